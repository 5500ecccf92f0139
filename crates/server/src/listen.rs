//! The socket, its connections, and their orderly end.

use crate::{Options, Served, routes, state::App};
use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::{server::graceful::GracefulShutdown, service::TowerToHyperService};
use std::{io, net::SocketAddr, sync::Arc, thread, time::Duration};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;

/// Later ones wait to be accepted.
const MOST_CONNECTIONS: usize = 4096;
const LARGEST_HEAD: usize = 64 << 10;
/// Templates and schemas are followed by recursion. Only the pages in use take memory.
const STACK: usize = 64 << 20;

/// A port that is taken, but refuses connections until the model is loaded.
pub struct Server(TcpSocket);

/// A server that clients can connect to.
pub struct Listening {
    listener: TcpListener,
    address: SocketAddr,
    app: Arc<App>,
    runtime: Runtime,
}

impl Server {
    /// Fails if the address is in use.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // On Windows this would let another program take the port.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(address).map(|()| Self(socket))
    }

    /// Starts to queue connections.
    pub fn listen(self, served: Served, options: Options) -> io::Result<Listening> {
        // The model may want every core, and a few threads carry all that it can write.
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(cores.div_ceil(4).min(4)).max_blocking_threads(cores.clamp(2, 8));
        let runtime = builder.thread_name("tensorite-server").thread_stack_size(STACK).enable_all().build()?;
        let listener = runtime.block_on(async { self.0.listen(MOST_CONNECTIONS as u32) })?;
        Ok(Listening { address: listener.local_addr()?, listener, app: Arc::new(App::new(served, options)), runtime })
    }
}

impl Listening {
    /// With the port that was chosen, if 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// From now on, SIGTERM and Ctrl-C come here and do not end the process.
    pub fn signals(&self) -> io::Result<Signals> {
        let _runtime = self.runtime.enter();
        #[cfg(unix)]
        let sources = {
            use tokio::signal::unix::{SignalKind, signal};
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
        };
        #[cfg(windows)]
        let sources = (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?);
        Ok(Signals { sources, count: 0 })
    }

    /// Serves until `stop` returns, and then finishes the requests that have begun. If `stop` returns a second time,
    /// they are cut off, and the result is false.
    pub fn run(self, mut stop: impl AsyncFnMut()) -> bool {
        let Self { listener, app, runtime, .. } = self;
        let (connections, timeout) = (GracefulShutdown::new(), app.options.timeout);
        runtime.block_on(async {
            tokio::select! {
                () = accept(listener, routes::all(&app), timeout, &connections) => {}
                () = stop() => {}
            }
            tokio::select! {
                () = connections.shutdown() => true,
                () = stop() => false,
            }
        })
    }
}

/// `axum::serve` would wait for ever for a client that stalls.
async fn accept(listener: TcpListener, router: Router, timeout: Duration, connections: &GracefulShutdown) {
    let (mut http, places) = (http1::Builder::new(), Arc::new(Semaphore::new(MOST_CONNECTIONS)));
    http.timer(TokioTimer::new()).header_read_timeout(timeout).max_buf_size(LARGEST_HEAD);
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                // Most likely no file can be opened until a connection ends.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        // A token is sent as soon as it is known. The connection works without this too.
        _ = stream.set_nodelay(true);
        let mut stream = TimeoutStream::new(stream);
        stream.set_write_timeout(Some(timeout));
        let service = TowerToHyperService::new(router.clone());
        let connection = connections.watch(http.serve_connection(TokioIo::new(Box::pin(stream)), service));
        tokio::spawn(async move {
            _ = connection.await.inspect_err(|error| tracing::debug!("a connection ended early: {error}"));
            drop(place);
        });
    }
}

/// The signals that ask a process to end.
pub struct Signals {
    #[cfg(unix)]
    sources: (tokio::signal::unix::Signal, tokio::signal::unix::Signal),
    #[cfg(windows)]
    sources: (tokio::signal::windows::CtrlC, tokio::signal::windows::CtrlBreak),
    count: usize,
}

impl Signals {
    /// Waits for one, and says how many have come.
    pub async fn next(&mut self) -> usize {
        tokio::select! {
            _ = self.sources.0.recv() => {}
            _ = self.sources.1.recv() => {}
        }
        self.count += 1;
        self.count
    }
}
