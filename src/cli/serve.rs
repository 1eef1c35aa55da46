//! `serve` and `worker`: the long-running commands, and their graceful shutdown.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use ipnet::IpNet;
use reqwest::Url;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::flags::{address, block, duration, size};
use super::storage::{Storage, default_memory};
use crate::chunks::Collection;
use crate::convert::{Backend, BackendChoice, DeviceChoice};
use crate::cpu;
use crate::jobs;
use crate::memory::Memory;
use crate::registry::{Registry, Runner, Spool};
use crate::server::api::AppState;
use crate::server::api::guard::Admission;
use crate::server::api::telemetry::Telemetry;
use crate::server::listen::Listener;
use crate::server::web::router;
use crate::server::{Issuers, Upstream, webhooks};

#[derive(clap::Args)]
pub struct Serve {
    /// The address to listen on
    #[arg(long, env = "STATEHOUSE_LISTEN", default_value = "127.0.0.1:8080")]
    listen: String,
    /// Require a token on every route but the health checks and the API's description
    #[arg(long, env = "STATEHOUSE_AUTH")]
    auth: bool,
    /// A JSON file of rules by which ID tokens, such as those of CI jobs, are accepted
    #[arg(long, env = "STATEHOUSE_OIDC", value_name = "FILE")]
    oidc: Option<PathBuf>,
    /// Listen beyond loopback without --auth, which lets anyone who can connect do anything
    #[arg(long, env = "STATEHOUSE_ALLOW_UNAUTHENTICATED")]
    allow_unauthenticated: bool,
    /// Another host name that an open loopback server answers to, as behind a proxy; repeats
    #[arg(long, env = "STATEHOUSE_ALLOW_HOST", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// Cast workers in this process; 0 leaves jobs to the pool
    #[arg(long, env = "STATEHOUSE_WORKERS", default_value_t = 1)]
    workers: usize,
    /// The largest upload
    #[arg(long, env = "STATEHOUSE_MAX_UPLOAD", default_value = "2TiB", value_parser = size)]
    max_upload: u64,
    /// Uploads in progress at once; more get a 429
    #[arg(long, env = "STATEHOUSE_MAX_CONCURRENT_UPLOADS", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    max_concurrent_uploads: u16,
    /// Spool space for all uploads in progress; more gets a 507 [default: the disk's free space]
    #[arg(long, env = "STATEHOUSE_MAX_SPOOL", value_parser = size)]
    max_spool: Option<u64>,
    /// How long a client may send or take nothing
    #[arg(long, env = "STATEHOUSE_STALL_TIMEOUT", default_value = "60s", value_parser = duration)]
    stall_timeout: Duration,
    /// How long to go on serving after a signal, while load balancers and clients move away
    #[arg(long, env = "STATEHOUSE_DRAIN", default_value = "0s", value_parser = duration)]
    drain: Duration,
    /// How long a publish waits for a worker to appear
    #[arg(long, env = "STATEHOUSE_JOB_WAIT", default_value = "30s", value_parser = duration)]
    job_wait: Duration,
    /// How often to collect garbage; 0 for never
    #[arg(long, env = "STATEHOUSE_GC_INTERVAL", default_value = "1h", value_parser = duration)]
    gc_interval: Duration,
    /// How long a deleted version can be restored, and how long its packs are then kept for downloads and backups
    #[arg(long, env = "STATEHOUSE_GC_GRACE", default_value = "24h", value_parser = duration)]
    gc_grace: Duration,
    /// How long a resumable upload or a draft lasts after its last byte
    #[arg(long, env = "STATEHOUSE_UPLOAD_EXPIRY", default_value = "24h", value_parser = duration)]
    upload_expiry: Duration,
    /// Weights larger than this are served under /hf as shards of about this size
    #[arg(long, env = "STATEHOUSE_HF_SHARD_SIZE", default_value = "40GB", value_parser = size)]
    hf_shard_size: u64,
    /// Another hub, from which /hf reads the names that are not this registry's
    #[arg(long, env = "STATEHOUSE_HF_UPSTREAM", value_name = "URL", value_parser = address, hide_env_values = true)]
    hf_upstream: Option<Url>,
    /// A block of private addresses that webhooks may reach, such as 10.1.0.0/16; repeats
    #[arg(long, env = "STATEHOUSE_WEBHOOK_ALLOW", value_name = "CIDR", value_delimiter = ',', value_parser = block)]
    webhook_allow: Vec<IpNet>,
    #[command(flatten)]
    worker: Work,
}

#[derive(clap::Args)]
pub struct Work {
    /// How long a shutdown waits for work in progress
    #[arg(long, env = "STATEHOUSE_SHUTDOWN_TIMEOUT", default_value = "5m", value_parser = duration)]
    shutdown_timeout: Duration,
    /// The budget for buffers and caches [default: 224MiB, and 32MiB for each thread]
    #[arg(long, env = "STATEHOUSE_MEMORY", value_parser = size)]
    memory: Option<u64>,
    /// Where to convert: auto, cpu or cuda:N
    #[arg(long, env = "STATEHOUSE_DEVICE", default_value = "auto", help_heading = "Converting")]
    device: DeviceChoice,
    /// What to convert with [default: with a GPU, the faster for each conversion; else native]
    #[arg(long, env = "STATEHOUSE_BACKEND", help_heading = "Converting")]
    backend: Option<BackendChoice>,
    /// The share of the GPU's memory that may be used
    #[arg(long, env = "STATEHOUSE_GPU_MEMORY_FRACTION", default_value_t = 0.25, help_heading = "Converting")]
    gpu_memory_fraction: f64,
    /// How much of its sources a task reads; the first of a large job read up to four times that
    #[arg(long, env = "STATEHOUSE_TASK_SIZE", default_value = "256MiB", value_parser = size, help_heading = "Converting")]
    task_size: u64,
    /// Threads for tensor work, shared by this process's workers [default: the machine's cores]
    #[arg(long, env = "STATEHOUSE_THREADS", value_parser = clap::value_parser!(u16).range(1..), help_heading = "Converting")]
    threads: Option<u16>,
    /// How many worker processes share this machine's cores, when --threads is not given
    #[arg(long, env = "STATEHOUSE_WORKERS_PER_MACHINE", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..), help_heading = "Converting")]
    workers_per_machine: u16,
    #[command(flatten)]
    storage: Storage,
}

impl Serve {
    pub fn threads(&self) -> usize {
        self.worker.threads()
    }

    pub async fn run(self) -> anyhow::Result<()> {
        let cannot_listen = || format!("cannot listen on {}", self.listen);
        let addresses: Vec<SocketAddr> =
            tokio::net::lookup_host(&self.listen).await.with_context(cannot_listen)?.collect();
        let is_local = addresses.iter().all(|address| address.ip().is_loopback());
        ensure!(
            is_local || self.auth || self.allow_unauthenticated,
            "{} is reachable from other machines: pass --auth, or --allow-unauthenticated to let anyone in",
            self.listen
        );
        ensure!(self.auth || self.oidc.is_none(), "--oidc needs --auth; without it, anyone is let in");
        let issuers = self.oidc.as_deref().map(Issuers::read).transpose()?;
        let upstream = self.hf_upstream.map(|url| Upstream::new(url, self.stall_timeout)).transpose()?;
        let memory = self.worker.memory()?;
        let backend = (self.workers > 0).then(|| self.worker.backend()).transpose()?;
        let listener = Listener::bind(&addresses).await.with_context(cannot_listen)?;
        let registry = self.worker.storage.open_with(self.job_wait, memory.clone()).await?;
        let stop = on_signal()?;
        let tasks = TaskTracker::new();
        // Workers outlast the requests that wait for them.
        let workers = TaskTracker::new();
        let stop_workers = CancellationToken::new();
        for backend in backend.iter().cycle().take(self.workers) {
            let work = jobs::work(registry.derive.clone(), self.worker.runner(backend), true, stop_workers.clone());
            workers.spawn(stopping(work, stop.clone()));
        }
        let webhooks = webhooks::Sender::new(self.webhook_allow, registry.events.lease / 2);
        let sender = webhooks.clone();
        workers.spawn(jobs::deliver(
            registry.events.clone(),
            move |message| sender.clone().send(message),
            stop.clone(),
        ));
        let _feed = cpu::spawn(registry.events.clone().watch());
        if self.auth && registry.access.tokens().await?.is_empty() {
            tracing::warn!("there is no token yet; make one with `statehouse token create --scope admin`");
        }
        let _recorder = cpu::spawn(record_continually(registry.clone()));
        let _collector = cpu::spawn(collect_periodically(registry.clone(), self.gc_interval, self.gc_grace));
        let router = router(Arc::new(AppState {
            spool: Spool::new(
                self.worker.storage.spool(),
                self.max_upload,
                self.max_spool,
                self.max_concurrent_uploads.into(),
                memory.clone(),
            ),
            memory,
            draining: stop.clone(),
            registry: registry.clone(),
            admission: Admission {
                auth: self.auth,
                hosts: (is_local && !self.auth).then_some(self.allow_host),
                issuers,
            },
            stall_timeout: self.stall_timeout,
            trash_grace: self.gc_grace,
            upload_expiry: self.upload_expiry,
            shard_size: self.hf_shard_size,
            upstream,
            webhooks,
            tasks: tasks.clone(),
            telemetry: Telemetry::new()?,
        }));
        println!("listening on http://{}", listener.address()?);
        let drained = async {
            stop.cancelled().await;
            if !self.drain.is_zero()
                && let Ok(again) = on_signal()
            {
                tracing::info!("draining");
                again.run_until_cancelled(tokio::time::sleep(self.drain)).await;
            }
        };
        let requests = listener.serve(router, self.stall_timeout, stop.clone(), drained).await;
        tracing::info!("shutting down");
        self.worker
            .wind_down(&registry, async {
                requests.await;
                tasks.close();
                tasks.wait().await;
                stop_workers.cancel();
                workers.close();
                workers.wait().await;
            })
            .await?;
        Ok(backend.iter().try_for_each(|backend| backend.health())?)
    }
}

impl Work {
    pub fn threads(&self) -> usize {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        self.threads.map_or((cores / usize::from(self.workers_per_machine)).max(1), usize::from)
    }

    fn memory(&self) -> anyhow::Result<Memory> {
        let limit = self.memory.unwrap_or_else(default_memory);
        ensure!(limit >= 16 << 20, "--memory must be at least 16MiB");
        let memory = Memory::new(limit);
        let ticking = memory.clone();
        std::thread::Builder::new().name("memory".into()).spawn(move || tick_continually(&ticking))?;
        Ok(memory)
    }

    fn backend(&self) -> anyhow::Result<Arc<Backend>> {
        Ok(Arc::new(Backend::open(self.backend, self.device, self.gpu_memory_fraction)?))
    }

    fn runner(&self, backend: &Arc<Backend>) -> Runner {
        Runner { backend: backend.clone(), task_size: self.task_size }
    }

    pub async fn run(self) -> anyhow::Result<()> {
        let backend = self.backend()?;
        let registry = self.storage.open_with(Duration::ZERO, self.memory()?).await?;
        let stop = on_signal()?;
        let work = jobs::work(registry.derive.clone(), self.runner(&backend), false, stop.clone());
        let _recorder = cpu::spawn(record_continually(registry.clone()));
        let worker = cpu::spawn(stopping(work, stop.clone()));
        stop.cancelled().await;
        tracing::info!("shutting down");
        self.wind_down(&registry, worker).await?;
        Ok(backend.health()?)
    }

    /// Waits for the work in progress, until the time-out or a second signal. Stopping sooner loses nothing acknowledged.
    async fn wind_down(&self, registry: &Registry, work: impl Future<Output = ()>) -> anyhow::Result<()> {
        let finish = async {
            work.await;
            tokio::time::timeout(Duration::from_secs(5), registry.maintain.catch_up()).await.ok();
            tokio::time::timeout(Duration::from_secs(5), registry.maintain.close()).await.ok();
        };
        if !matches!(
            on_signal()?.run_until_cancelled(tokio::time::timeout(self.shutdown_timeout, finish)).await,
            Some(Ok(()))
        ) {
            tracing::warn!("stopped with work still in progress");
        }
        Ok(())
    }
}

/// A worker ends by itself only when its device has failed. The process then stops too, so that it is restarted.
async fn stopping(work: impl Future<Output = ()>, stop: CancellationToken) {
    work.await;
    stop.cancel();
}

fn on_signal() -> std::io::Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let token = CancellationToken::new();
    let guard = token.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        drop(guard);
    });
    Ok(token)
}

async fn collect_periodically(registry: Registry, interval: Duration, grace: Duration) {
    while !interval.is_zero() {
        // Replicas that start together drift apart.
        tokio::time::sleep(interval.mul_f64(rand::random_range(0.9..1.1))).await;
        match registry.maintain.collect(&Collection { grace, dry_run: false, sweep: false }, "collector").await {
            Ok(collected) => {
                tracing::info!(freed_bytes = collected.freed_bytes, versions = collected.versions.len(), "collected")
            }
            Err(error) => tracing::warn!(%error, "a collection failed"),
        }
    }
}

/// Lets the cache expire, and gives memory back to the system whenever work that took much has ended.
fn tick_continually(memory: &Memory) {
    let mut untrimmed = 0;
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let freed = memory.tick();
        untrimmed += freed;
        if freed < 1 << 20 && untrimmed > 32 << 20 {
            cpu::trim();
            untrimmed = 0;
        }
    }
}

async fn record_continually(registry: Registry) {
    loop {
        let outcome = registry.maintain.catch_up().await;
        if let Err(error) = &outcome {
            tracing::warn!(%error, "the object store lacks some changes so far");
        }
        tokio::time::sleep(Duration::from_secs(if outcome.is_ok() { 1 } else { 5 })).await;
    }
}
