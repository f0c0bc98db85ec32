//! `lockstream serve`.

use std::thread;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;

use super::Outcome;
use super::launch::Launch;
use crate::chat::{Model, TemplateKwargs};
use crate::error::Result;
use crate::server::Server;

/// How long replies in progress may go on after a signal.
const GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one, which the log gives
    #[arg(long, default_value_t = 30000)]
    port: u16,
    /// What clients call the model [default: the value of --model-path, or `demo`]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// Defaults for chats, such as '{"thinking": true, "reasoning_effort": "low"}'
    #[arg(long, value_name = "JSON", value_parser = template_kwargs)]
    default_chat_template_kwargs: Option<TemplateKwargs>,
    #[command(flatten)]
    launch: Launch,
}

impl Args {
    fn load(self) -> Result<Model> {
        let mut model = self.launch.start()?;
        model.name = self.served_model_name.unwrap_or(model.name);
        model.defaults = self.default_chat_template_kwargs.unwrap_or_default();
        Ok(model)
    }
}

fn template_kwargs(json: &str) -> serde_json::Result<TemplateKwargs> {
    serde_json::from_str(json)
}

#[tokio::main]
pub async fn run(args: Args) -> Outcome {
    let began = Instant::now();
    let mut signals = [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    let listener = TcpListener::bind((args.host.as_str(), args.port))
        .await
        .map_err(|error| format!("cannot listen on {}:{}: {error}", args.host, args.port))?;
    let address = listener.local_addr()?;
    tracing::info!("listening on http://{address}");

    let server = Server::default();
    let (stop, stopped) = oneshot::channel::<()>();
    let running = tokio::spawn(server.clone().run(listener, async { drop(stopped.await) }));

    // Not one of the runtime's threads: it would wait for that, and a signal must end a long load.
    let (done, loaded) = oneshot::channel();
    thread::spawn(move || drop(done.send(args.load())));
    let model = tokio::select! {
        model = loaded => model.map_err(|_| "loading the model panicked")??,
        () = any(&mut signals) => return Ok(()),
    };
    let name = model.name.clone();
    server.set_model(model);
    tracing::info!("ready after {:.1?}: serving `{name}` on http://{address}", began.elapsed());

    any(&mut signals).await;
    tracing::info!("stopping; replies in progress have {GRACE:?} to end");
    drop(stop);
    tokio::select! {
        _ = tokio::time::timeout(GRACE, running) => {}
        () = any(&mut signals) => {}
    }
    Ok(())
}

async fn any([interrupt, terminate]: &mut [Signal; 2]) {
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
}
