//! Models named by their place on the hub, against a stand-in for the hub on loopback.

use std::collections::{BTreeSet, HashMap};
use std::process::Command;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::get;
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::cli::{assert_fails, output_of};
use crate::program::{CHAT, GREETING, Server, chat, demo_folder, lockstream};

const INDEX: &str = "model.safetensors.index.json";

#[derive(Default)]
struct Repository {
    files: HashMap<&'static str, Vec<u8>>,
    revision: Mutex<u32>,
    asked_for: Mutex<BTreeSet<String>>,
    /// While a test holds this, the hub answers nothing.
    gate: tokio::sync::Mutex<()>,
}

/// Has the demo model as `someone/demo`, and an empty cache to download it into.
struct Hub {
    repository: Arc<Repository>,
    url: String,
    cache: TempDir,
    _runtime: Runtime,
}

impl Hub {
    fn new(edit: impl FnOnce(&mut HashMap<&'static str, Vec<u8>>)) -> Self {
        let names = ["config.json", "tokenizer.json", "model.safetensors"];
        let mut files =
            names.map(|name| (name, std::fs::read(demo_folder().join(name)).unwrap())).into();
        edit(&mut files);
        let repository = Arc::new(Repository { files, ..Repository::default() });
        let router = Router::new().route("/someone/demo/resolve/main/{name}", get(serve_file));
        let router = router.with_state(Arc::clone(&repository));
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        runtime.spawn(axum::serve(listener, router).into_future());
        Self { repository, url, cache: tempfile::tempdir().unwrap(), _runtime: runtime }
    }

    fn lockstream(&self, args: &[&str]) -> Command {
        let mut command = lockstream(args);
        command.env("HF_ENDPOINT", &self.url).env("HF_HOME", self.cache.path());
        command
    }

    fn greet(&self) -> Command {
        self.lockstream(&["generate", "Hello!", "--temperature=0", "--model=someone/demo"])
    }

    /// The files asked for since the last call.
    fn asked_for(&self) -> Vec<String> {
        std::mem::take(&mut *self.repository.asked_for.lock().unwrap()).into_iter().collect()
    }
}

async fn serve_file(
    State(repository): State<Arc<Repository>>,
    Path(name): Path<String>,
    request: HeaderMap,
) -> Result<impl IntoResponse, StatusCode> {
    drop(repository.gate.lock().await);
    repository.asked_for.lock().unwrap().insert(name.clone());
    let file = repository.files.get(name.as_str()).ok_or(StatusCode::NOT_FOUND)?;
    let part = if request["range"] == "bytes=0-0" { &file[..1] } else { file };
    let headers = [
        ("etag", name.replace('.', "-")),
        ("x-repo-commit", repository.revision.lock().unwrap().to_string()),
        ("content-range", format!("bytes 0-{}/{}", part.len() - 1, file.len())),
    ];
    Ok((StatusCode::PARTIAL_CONTENT, headers, part.to_vec()))
}

#[test]
fn a_server_answers_503_until_its_model_has_arrived() {
    let hub = Hub::new(|_| {});
    let closed = hub.repository.gate.blocking_lock();
    let serve = || Server::listening(&mut hub.lockstream(&["serve", "--model=someone/demo"]));
    assert!(serve().signal("INT").success(), "a signal must end a download too");

    let (server, hello) = (serve(), chat("Hello!", json!({"model": "someone/demo"})));
    let raw = json!({"text": "Hello!"});
    for (status, reply) in [
        server.get("/health"),
        server.get("/v1/models"),
        server.post(CHAT, &hello),
        server.post("/generate", &raw),
    ] {
        assert_eq!((status, &reply["error"]["code"]), (503, &json!("unavailable")));
    }
    drop(closed);
    server.wait_until_ready();
    assert_eq!(server.ask(CHAT, &hello)["choices"][0]["message"]["content"], GREETING);
}

#[test]
fn only_the_files_that_are_needed_are_fetched_and_only_once() {
    let hub = Hub::new(|files| {
        let weights = files.remove("model.safetensors").unwrap();
        files.insert("shard.safetensors", weights);
        files.insert(INDEX, br#"{"weight_map": {"embed.weight": "shard.safetensors"}}"#.to_vec());
    });
    output_of(hub.greet().args(["--load-format=dummy", "--max-tokens=1"]));
    assert_eq!(hub.asked_for(), ["config.json", "tokenizer.json"]);

    // The weights now belong to a later revision than the files in the cache.
    *hub.repository.revision.lock().unwrap() += 1;
    assert_eq!(output_of(&mut hub.greet()).0.trim_end(), GREETING);
    assert_eq!(hub.asked_for(), ["config.json", INDEX, "shard.safetensors", "tokenizer.json"]);

    assert_eq!(output_of(&mut hub.greet()).0.trim_end(), GREETING);
    assert!(hub.asked_for().is_empty());
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let hub =
        Hub::new(|files| drop(files.insert("config.json", br#"{"model_type": "llama"}"#.to_vec())));
    assert_fails(&mut hub.greet(), "llama");
    assert_eq!(hub.asked_for(), ["config.json"]);
}

#[test]
fn a_name_that_the_hub_lacks_is_reported_as_neither_folder_nor_model() {
    let hub = Hub::new(|_| {});
    let words = "`someone/else` is not a folder, and its config.json could not be fetched";
    assert_fails(&mut hub.lockstream(&["generate", "Hello!", "--model=someone/else"]), words);
}
