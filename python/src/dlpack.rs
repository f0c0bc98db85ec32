//! Borrows other libraries' tensors by DLPack. The layouts are those of its version 1.3.
#![allow(unsafe_code)]

use std::array::from_fn;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null, null_mut};

use lockstream::eager::{DType, MAX_RANK, Tensor};
use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

const MAJOR_VERSION: u32 = 1;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

// Kinds of device.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;

const U16: DType = DType { code: 1, bits: 16, lanes: 1 };

/// `DLTensor`. One is only ever reached through an [`Export`], which keeps its pointers valid.
#[derive(Clone, Copy)]
#[repr(C)]
struct View {
    data: *mut c_void,
    device_kind: i32,
    ordinal: i32,
    rank: i32,
    dtype: DType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

impl View {
    const ABSENT: Self = Self {
        data: null_mut(),
        device_kind: CUDA,
        ordinal: 0,
        rank: 0,
        dtype: DType::U8,
        shape: null(),
        strides: null(),
        byte_offset: 0,
    };
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Managed {
    major_version: u32,
    minor_version: u32,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
    flags: u64,
    view: View,
}

type SetError = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char);

/// `DLPackExchangeAPI`: a framework's C functions, which neither run Python nor touch a stream.
#[repr(C)]
pub struct ExchangeApi {
    major_version: u32,
    minor_version: u32,
    previous: *const c_void,
    allocate: unsafe extern "C" fn(*mut View, *mut *mut Managed, *mut c_void, SetError) -> c_int,
    export: unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Managed) -> c_int,
    import: *const c_void,
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut View) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

impl ExchangeApi {
    fn of(object: &Bound<PyAny>) -> Option<&'static Self> {
        let name = intern!(object.py(), "__dlpack_c_exchange_api__");
        let capsule = object.get_type().getattr(name).ok()?.cast_into::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
        // SAFETY: every version of the table starts with its version, and lasts as long as the process.
        unsafe { (table.cast::<u32>().read() == MAJOR_VERSION).then(|| table.cast().as_ref()) }
    }

    /// The stream that the framework's own operations on this GPU would use now.
    pub fn current_stream(&self, py: Python, ordinal: i32) -> PyResult<usize> {
        let mut stream = null_mut();
        // SAFETY: the pointer is to a local, and the thread is attached to the interpreter.
        match unsafe { (self.current_stream)(CUDA, ordinal, &mut stream) } {
            0 => Ok(stream as usize),
            _ => Err(PyErr::fetch(py)),
        }
    }

    /// GPU memory from the framework's allocator, for work on its current stream.
    pub fn allocate<'py>(&'static self, ordinal: i32, bytes: usize) -> PyResult<Export<'py>> {
        unsafe extern "C" fn keep(problem: *mut c_void, _: *const c_char, text: *const c_char) {
            // SAFETY: `problem` is the string below, and the framework passes a C string.
            unsafe { *problem.cast() = CStr::from_ptr(text).to_string_lossy().into_owned() }
        }
        let (shape, strides) = ([bytes as i64], [1]);
        let (shape, strides) = (shape.as_ptr(), strides.as_ptr());
        let mut prototype = View { ordinal, rank: 1, shape, strides, ..View::ABSENT };
        let (mut managed, mut problem) = (null_mut(), String::new());
        // SAFETY: every pointer is to a local that outlives the call.
        unsafe { (self.allocate)(&mut prototype, &mut managed, (&raw mut problem).cast(), keep) };
        self.own(managed).ok_or_else(|| PyMemoryError::new_err(problem))
    }

    fn own<'py>(&'static self, managed: *mut Managed) -> Option<Export<'py>> {
        let managed = NonNull::new(managed)?;
        // SAFETY: the framework has just handed this over, in the table's version.
        let Managed { view, flags, .. } = *unsafe { managed.as_ref() };
        Some(Export { view, flags, owner: Owner::Exchange(self, managed) })
    }
}

enum Owner<'py> {
    Exchange(&'static ExchangeApi, NonNull<Managed>),
    /// The tensor itself, which has only been described.
    Object(
        &'static ExchangeApi,
        #[expect(dead_code, reason = "held to keep it")] Bound<'py, PyAny>,
    ),
    /// It is never marked as used, so its own destructor releases the tensor.
    Capsule(#[expect(dead_code, reason = "held for its destructor")] Bound<'py, PyCapsule>),
}

/// A tensor whose memory stays alive until this is dropped.
pub struct Export<'py> {
    view: View,
    flags: u64,
    owner: Owner<'py>,
}

impl<'py> Export<'py> {
    pub fn new(object: &Bound<'py, PyAny>, is_written: bool) -> PyResult<Self> {
        let Some(api) = ExchangeApi::of(object) else { return Self::by_capsule(object) };
        // A bare description costs no allocation, but does not say whether it may be written.
        if let Some(describe) = api.describe.filter(|_| !is_written) {
            let mut view = View::ABSENT;
            // SAFETY: the table is that of the object's type, and the thread is attached.
            return match unsafe { describe(object.as_ptr(), &mut view) } {
                0 => Ok(Self { view, flags: READ_ONLY, owner: Owner::Object(api, object.clone()) }),
                _ => Err(PyErr::fetch(object.py())),
            };
        }
        let mut managed = null_mut();
        // SAFETY: the table is that of the object's type, and the thread is attached.
        unsafe { (api.export)(object.as_ptr(), &mut managed) };
        api.own(managed).ok_or_else(|| PyErr::fetch(object.py()))
    }

    fn by_capsule(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
            return Err(PyTypeError::new_err("it has no `__dlpack__`"));
        };
        let (kind, _): (i32, i32) = object.call_method0("__dlpack_device__")?.extract()?;
        let keywords = PyDict::new(py);
        // For any other value the producer orders two streams, which would break a capture.
        keywords.set_item("stream", (kind == CUDA).then_some(-1))?;
        keywords.set_item("max_version", (MAJOR_VERSION, 3))?;
        let capsule = match export.call((), Some(&keywords)) {
            // A producer from before version 1, such as NumPy 1, does not know the keyword.
            Err(error) if error.is_instance_of::<PyTypeError>(py) => {
                keywords.del_item("max_version")?;
                export.call((), Some(&keywords))
            }
            result => result,
        };
        let capsule = capsule?.cast_into::<PyCapsule>()?;
        if capsule.is_valid_checked(Some(c"dltensor")) {
            // Without a version, the view comes first and there are no flags.
            let view = capsule.pointer_checked(Some(c"dltensor"))?.cast::<View>();
            // SAFETY: the capsule's name says what it holds.
            let view = unsafe { view.read() };
            return Ok(Self { view, flags: 0, owner: Owner::Capsule(capsule) });
        }
        let managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?.cast::<Managed>();
        // SAFETY: the capsule's name says what it holds, and no version above ours was asked for.
        let Managed { view, flags, .. } = *unsafe { managed.as_ref() };
        Ok(Self { view, flags, owner: Owner::Capsule(capsule) })
    }

    /// A bare description lasts only until Python runs again, so this must come first.
    pub fn tensor(&self) -> PyResult<Tensor> {
        let view = &self.view;
        let device = match view.device_kind {
            CPU | PINNED => Tensor::CPU,
            CUDA => view.ordinal,
            kind => {
                let problem = format!("its DLPack device type is {kind}, neither the CPU nor CUDA");
                return Err(PyValueError::new_err(problem));
            }
        };
        let rank = view.rank as usize;
        if rank > MAX_RANK {
            let problem = format!("it has {rank} dimensions, and may have {MAX_RANK}");
            return Err(PyValueError::new_err(problem));
        }
        // NumPy has no bfloat16, so its callers pass the bits.
        let is_bits = view.dtype == U16 && self.exchange_api().is_none();
        let dtype = if is_bits { DType::BF16 } else { view.dtype };

        // SAFETY: the producer gives a size for each dimension.
        let shape: [_; MAX_RANK] = from_fn(|dimension| unsafe {
            if dimension < rank { *view.shape.add(dimension) as usize } else { 0 }
        });
        let data = view.data.wrapping_byte_add(view.byte_offset as usize);
        let mut tensor = Tensor::dense(data, dtype, device, &shape[..rank]);
        if !view.strides.is_null() {
            // SAFETY: likewise for the strides, which it may leave out of a dense tensor.
            unsafe { view.strides.copy_to(tensor.strides.as_mut_ptr(), rank) };
        }
        // A write to a copy would be lost.
        tensor.read_only = self.flags & (READ_ONLY | IS_COPIED) != 0;
        Ok(tensor)
    }

    pub fn exchange_api(&self) -> Option<&'static ExchangeApi> {
        match self.owner {
            Owner::Exchange(api, _) | Owner::Object(api, _) => Some(api),
            Owner::Capsule(_) => None,
        }
    }
}

impl Drop for Export<'_> {
    fn drop(&mut self) {
        if let Owner::Exchange(_, managed) = self.owner {
            // SAFETY: this is the tensor's one owner, and nothing reads it afterwards.
            unsafe { managed.as_ref().deleter.inspect(|delete| delete(managed.as_ptr())) };
        }
    }
}
