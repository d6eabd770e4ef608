//! `busbw serve`: benchmarks on request, over HTTP. Each run is a job of its own, so this process
//! never starts MPI.

mod child;
mod fields;
#[cfg(feature = "internals")]
pub mod fuzz;
mod hosts;
mod job;

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::extract::rejection::JsonRejection;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Map, Value, json};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;

use self::fields::{BandwidthTest, Fields, NcclTest};
use crate::error::{Error, ErrorKind, Result};

const BODY_LIMIT: usize = 16 << 10;
const FILE_LIMIT: u64 = 4 << 20;
/// How long the server waits for its last reply to be sent, after it is told to stop.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Settings {
    pub address: SocketAddr,
    pub access: Access,
    pub host_file: Option<PathBuf>,
    pub time_limit: Duration,
    pub require_gpu: bool,
    pub sysroot: Option<PathBuf>,
}

/// Who may start a run. `/health` is always open, for probes.
pub enum Access {
    /// Any program on this host, but not a web page in a browser.
    Local,
    BehindGateway,
    Token(String),
    HealthOnly,
}

struct Service {
    settings: Settings,
    /// Allows one run at a time. It is held until the job ends, even if the client has
    /// disconnected.
    run_lock: Arc<Mutex<()>>,
    is_stopping: AtomicBool,
}

/// Why a request was not run.
#[derive(Debug)]
struct HttpError(StatusCode, String);

impl HttpError {
    fn bad_value(detail: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, detail.into())
    }

    fn internal(detail: impl ToString) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, detail.to_string())
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"detail": self.1}))).into_response()
    }
}

type HttpResult<T> = std::result::Result<T, HttpError>;

/// Serve until SIGINT or SIGTERM. Returns `busbw`'s exit code.
pub fn run(settings: Result<Settings>) -> u8 {
    let outcome = settings.and_then(|settings| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().build().map_err(Error::bug)?;
        runtime.block_on(listen(settings))
    });
    let Err(error) = outcome else { return 0 };
    log(&format!("error: {error}"));
    if error.kind == ErrorKind::Usage { 2 } else { 4 }
}

fn log(text: &str) {
    // A closed log is no reason to stop serving.
    let _ = writeln!(io::stderr(), "# busbw: {text}");
}

/// Read a small text file, and remove the byte order mark that some editors add.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut text = String::new();
    let mut file = File::open(path)?.take(FILE_LIMIT);
    file.read_to_string(&mut text)?;
    if file.limit() == 0 {
        return Err(io::Error::other("it is larger than 4 MiB"));
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

async fn listen(settings: Settings) -> Result<()> {
    let listener = TcpListener::bind(settings.address).await.map_err(|cause| {
        ErrorKind::Usage.error(
            format!("cannot listen at {}: {cause}", settings.address),
            "Give --listen an address of this host and a free port.",
        )
    })?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::bug)?;
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::bug)?;
    let address = listener.local_addr().map_err(Error::bug)?;
    log(&format!("listening at http://{address}"));

    let service = Arc::new(Service {
        settings,
        run_lock: Arc::default(),
        is_stopping: AtomicBool::new(false),
    });
    let stopping = Arc::clone(&service);
    let (stopped, has_stopped) = tokio::sync::oneshot::channel();
    let server = axum::serve(listener, routes(service)).with_graceful_shutdown(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        stopping.is_stopping.store(true, Ordering::Relaxed);
        // Keep holding the lock, so that no other run starts.
        let _ = stopped.send(Arc::clone(&stopping.run_lock).lock_owned().await);
    });
    let server = tokio::spawn(server.into_future());
    let _run_lock = has_stopped.await;
    // A caller that never finishes its request must not keep the server alive.
    let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, server).await;
    Ok(())
}

fn routes(service: Arc<Service>) -> Router {
    let unknown = "the routes are GET /health, POST /nccl-test and POST /bandwidth-test";
    Router::new()
        .route("/nccl-test", post(test::<NcclTest>))
        .route("/bandwidth-test", post(test::<BandwidthTest>))
        .route_layer(middleware::from_fn_with_state(service.clone(), authorize))
        .route("/health", get(async || Json(json!({"status": "OK"}))))
        .fallback(async || HttpError(StatusCode::NOT_FOUND, unknown.into()))
        .method_not_allowed_fallback(async || {
            HttpError(StatusCode::METHOD_NOT_ALLOWED, unknown.into())
        })
        .layer(DefaultBodyLimit::max(BODY_LIMIT))
        .with_state(service)
}

/// Check access before the request's body is read.
async fn authorize(State(service): State<Arc<Service>>, request: Request, next: Next) -> Response {
    let offered = request.headers().get(header::AUTHORIZATION);
    let offered = offered
        .and_then(|value| value.to_str().ok()?.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map_or("", |(_, token)| token.trim());
    match &service.settings.access {
        Access::HealthOnly => {
            let detail = "this server only answers GET /health";
            HttpError(StatusCode::NOT_FOUND, detail.into()).into_response()
        }
        // A web page can make its own host name resolve to loopback, but it cannot leave out the
        // Origin header.
        Access::Local if request.headers().contains_key(header::ORIGIN) => {
            let detail = "a web page may start a run only at a server with --token-file";
            HttpError(StatusCode::FORBIDDEN, detail.into()).into_response()
        }
        Access::Token(token) if !bool::from(token.as_bytes().ct_eq(offered.as_bytes())) => {
            let detail = "send the server's token, as Authorization: Bearer TOKEN";
            let error = HttpError(StatusCode::UNAUTHORIZED, detail.into());
            ([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response()
        }
        _ => next.run(request).await,
    }
}

async fn test<T: Fields>(
    State(service): State<Arc<Service>>,
    body: std::result::Result<Json<Map<String, Value>>, JsonRejection>,
) -> HttpResult<Json<Value>> {
    let Json(body) = body.map_err(|rejection| {
        let status = match rejection.status() {
            StatusCode::BAD_REQUEST => StatusCode::UNPROCESSABLE_ENTITY,
            status => status,
        };
        HttpError(status, rejection.body_text())
    })?;
    let run_spec = fields::run_spec::<T>(body)?;
    let run_lock = Arc::clone(&service.run_lock)
        .try_lock_owned()
        .map_err(|_| {
            let detail = "another run is under way; ask again when it has ended";
            HttpError(StatusCode::CONFLICT, detail.into())
        })?;
    let work = move || {
        let _run_lock = run_lock;
        job::run(&run_spec, &service.settings, &service.is_stopping)
    };
    let reply = tokio::task::spawn_blocking(work).await;
    reply.map_err(HttpError::internal)?.map(Json)
}
