//! Turns a call's Python arguments into those of an entry point.

use lockstream::eager::{self, Tensor};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::dlpack::{ExchangeApi, Export};

/// One call's arguments. Their tensors stay alive until this is dropped.
pub struct Arguments<'py> {
    pub op: &'static str,
    values: Bound<'py, PyTuple>,
    taken: usize,
    exports: Vec<Export<'py>>,
    /// The first tensor's, as [`Tensor::device`] has it.
    pub device: i32,
}

impl<'py> Arguments<'py> {
    pub fn new(op: &'static str, values: Bound<'py, PyTuple>) -> Self {
        let exports = Vec::with_capacity(values.len());
        Self { op, values, taken: 0, exports, device: Tensor::CPU }
    }

    pub fn take<P: Parameter>(&mut self, name: &str) -> PyResult<P::Value> {
        let object = self.values.get_item(self.taken)?;
        self.taken += 1;
        self.convert::<P>(name, &object)
    }

    pub fn convert<P: Parameter>(
        &mut self,
        name: &str,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<P::Value> {
        P::convert(self, object).map_err(|cause| {
            let (py, op, seen) = (object.py(), self.op, object.get_type());
            let seen = seen.name().map_or_else(|_| seen.to_string(), |name| name.to_string());
            // PyTorch appends its C++ stack.
            let reason = cause.value(py).to_string();
            let reason = reason.lines().next().unwrap_or_default();
            let text = format!("{op}: `{name}`, of type {seen}, is unfit: {reason}");
            match cause.is_instance_of::<PyTypeError>(py) {
                true => PyTypeError::new_err(text),
                false => PyValueError::new_err(text),
            }
        })
    }

    /// That of the first tensor's framework, which says where the call runs.
    pub fn exchange_api(&self) -> Option<&'static ExchangeApi> {
        self.exports.first()?.exchange_api()
    }
}

/// A kind of parameter. `Option` of one also takes `None`.
pub trait Parameter {
    type Value;

    /// Its type in a `torch.library` schema.
    fn schema(name: &str) -> String;

    fn convert<'py>(
        arguments: &mut Arguments<'py>,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Self::Value>;
}

/// A tensor that the call reads.
pub type In = TensorParameter<false>;
/// A tensor that the call writes.
pub type Out = TensorParameter<true>;

pub struct TensorParameter<const IS_WRITTEN: bool>;

impl<const IS_WRITTEN: bool> Parameter for TensorParameter<IS_WRITTEN> {
    type Value = Tensor;

    fn schema(name: &str) -> String {
        if IS_WRITTEN { format!("Tensor({name}!)") } else { "Tensor".into() }
    }

    fn convert<'py>(
        arguments: &mut Arguments<'py>,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Tensor> {
        let export = Export::new(object, IS_WRITTEN)?;
        let tensor = export.tensor()?;
        if arguments.exports.is_empty() {
            arguments.device = tensor.device;
        }
        arguments.exports.push(export);
        Ok(tensor)
    }
}

impl Parameter for eager::Mode {
    type Value = Self;

    fn schema(_: &str) -> String {
        "str".into()
    }

    fn convert(_: &mut Arguments, object: &Bound<PyAny>) -> PyResult<Self> {
        match object.extract()? {
            "decode" => Ok(Self::Decode),
            "prefill" => Ok(Self::Prefill),
            "prefill_native" => Ok(Self::PrefillNative),
            other => Err(PyValueError::new_err(format!(
                "it is '{other}' but must be 'decode', 'prefill' or 'prefill_native'"
            ))),
        }
    }
}

impl<P: Parameter> Parameter for Option<P> {
    type Value = Option<P::Value>;

    fn schema(name: &str) -> String {
        P::schema(name) + "?"
    }

    fn convert<'py>(
        arguments: &mut Arguments<'py>,
        object: &Bound<'py, PyAny>,
    ) -> PyResult<Self::Value> {
        (!object.is_none()).then(|| P::convert(arguments, object)).transpose()
    }
}

macro_rules! scalars {
    ($($scalar:ty => $schema:literal),*) => {$(
        impl Parameter for $scalar {
            type Value = Self;

            fn schema(_: &str) -> String {
                $schema.into()
            }

            fn convert(_: &mut Arguments, object: &Bound<PyAny>) -> PyResult<Self> {
                object.extract()
            }
        }
    )*};
}

scalars!(bool => "bool", f32 => "float", u32 => "int", usize => "int");
