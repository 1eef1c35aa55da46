//! The command line. Every flag has a `STATEHOUSE_*` variable, and the flag wins.

mod admin;
mod browse;
mod check_device;
mod copy;
mod derive;
mod derive_local;
mod describe;
mod edit;
mod exit;
mod flags;
mod import;
mod offline;
mod output;
mod pull;
mod push;
mod release;
mod serve;
mod storage;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::EnvFilter;

/// A model checkpoint registry that understands what it stores
#[derive(Parser)]
#[command(name = "statehouse", version, after_long_help = exit::EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print results as JSON
    #[arg(long, env = "STATEHOUSE_JSON", global = true, help_heading = "Output")]
    json: bool,
    /// How to write the log, on standard error
    #[arg(long, env = "STATEHOUSE_LOG_FORMAT", default_value = "text", global = true, help_heading = "Output")]
    log_format: LogFormat,
    /// What to log: a level, or directives such as `statehouse=debug`
    #[arg(
        long,
        env = "STATEHOUSE_LOG",
        default_value = "warn,statehouse=info,sqlx=error",
        global = true,
        help_heading = "Output"
    )]
    log: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Run the registry
    Serve(serve::Serve),
    /// Take jobs from a registry's queue
    Worker(serve::Work),
    /// Publish a checkpoint, or a model's folder
    Push(Box<push::Push>),
    /// Download a version, and verify it
    Pull(pull::Pull),
    /// Copy a version to another registry, with its cast, metrics, tags and aliases
    Copy(copy::CopyVersion),
    /// Bring a model from another kind of registry
    #[command(subcommand)]
    Import(import::Import),
    /// Compare two versions
    Diff(browse::Diff),
    /// List the models, one model's versions, or versions across models
    Ls(browse::Ls),
    /// Move an alias to a version, through its gate
    Promote(release::Promote),
    /// Move an alias back to the version that it had before, even if that has worse metrics
    Rollback(release::Rollback),
    /// List an alias's moves, newest first
    History(release::History),
    /// Show, set or remove the checks that a version must pass to take an alias
    Gate(release::GateCommand),
    /// Show or change a version's tags, metrics and description
    Tag(edit::Tag),
    /// Delete a version, an alias or a model
    Rm(edit::Rm),
    /// Bring back a version that was deleted within the grace period
    Restore(edit::Restore),
    /// Keep a version from being edited or deleted
    Lock(edit::Target),
    /// Let a version be edited and deleted again
    Unlock(edit::Target),
    /// Describe a checkpoint, without a server
    Inspect(offline::Inspect),
    /// Normalize, cast and rewrite a checkpoint, without a server
    Convert(offline::Convert),
    /// Quantize a version or a local model to fp8, int8 or int4
    Quantize(derive::Quantize),
    /// Merge a LoRA adapter into its base, in the registry or locally
    Merge(derive::Merge),
    /// Average versions or local checkpoints
    Average(derive::Average),
    /// Apply retention, and free what no version needs
    Gc(admin::Gc),
    /// Verify every stored chunk; exits with 1 on damage
    Fsck(storage::Storage),
    /// Rebuild or complete the database from the object store; exits with 1 on damage
    Recover(storage::Storage),
    /// Create, list and revoke tokens
    Token(admin::Tokens),
    /// Check the torch back end against the native one, and time both
    CheckDevice(check_device::CheckDevice),
    /// Print the OpenAPI document
    Openapi,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Lets every switch's variable be `1` or `yes`, as well as `true`.
fn with_lenient_switches(command: clap::Command) -> clap::Command {
    let lenient = |arg: clap::Arg| match arg.get_action() {
        clap::ArgAction::SetTrue => arg.value_parser(clap::builder::BoolishValueParser::new()),
        _ => arg,
    };
    command.mut_args(lenient).mut_subcommands(with_lenient_switches)
}

/// Runs the `statehouse` command with this process's arguments.
pub fn main() -> ExitCode {
    let cli = Cli::from_arg_matches(&with_lenient_switches(Cli::command()).get_matches())
        .unwrap_or_else(|error| error.exit());
    let as_json = cli.json;
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(&cli.log))
        .with_writer(std::io::stderr)
        .with_target(false);
    match cli.log_format {
        LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).with_span_list(false).init(),
    }
    #[expect(
        deprecated,
        reason = "the provider that replaces ring is a large C build, and only adds post-quantum key exchange"
    )]
    rustls::crypto::ring::default_provider().install_default().ok();
    // The usual limit of 1,024 open files is fewer than a cluster's readers, or its ranks' files. The system may refuse.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
    crate::cpu::start(match &cli.command {
        Command::Serve(serve) => serve.threads(),
        Command::Worker(work) => work.threads(),
        _ => 0,
    });
    // Each blocking thread keeps freed buffers of its own, so their number shows in the memory that is held.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(4 * crate::cpu::threads() + 4)
        .enable_all()
        .build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(cli));
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| exit::report(error, as_json))
}

async fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    match cli.command {
        Command::Serve(serve) => serve.run().await?,
        Command::Worker(work) => work.run().await?,
        Command::Push(push) => push.run(cli.json).await?,
        Command::Pull(pull) => pull.run(cli.json).await?,
        Command::Copy(copy) => copy.run(cli.json).await?,
        Command::Import(import::Import::Mlflow(import)) => import.run(cli.json).await?,
        Command::Diff(diff) => diff.run(cli.json).await?,
        Command::Ls(ls) => ls.run(cli.json).await?,
        Command::Promote(promote) => promote.run(cli.json).await?,
        Command::Rollback(rollback) => rollback.run(cli.json).await?,
        Command::History(history) => history.run(cli.json).await?,
        Command::Gate(gate) => gate.run(cli.json).await?,
        Command::Tag(tag) => tag.run(cli.json).await?,
        Command::Rm(rm) => rm.run(cli.json).await?,
        Command::Restore(restore) => restore.run(cli.json).await?,
        Command::Lock(target) => target.lock(true, cli.json).await?,
        Command::Unlock(target) => target.lock(false, cli.json).await?,
        Command::Inspect(inspect) => inspect.run(cli.json).await?,
        Command::Convert(convert) => convert.run(cli.json).await?,
        Command::Quantize(quantize) => quantize.run(cli.json).await?,
        Command::Merge(merge) => merge.run(cli.json).await?,
        Command::Average(average) => average.run(cli.json).await?,
        Command::Gc(gc) => gc.run(cli.json).await?,
        Command::Fsck(storage) => return admin::fsck(storage, cli.json).await,
        Command::Recover(storage) => return admin::recover(storage, cli.json).await,
        Command::Token(tokens) => tokens.run(cli.json).await?,
        Command::CheckDevice(check) => check.run(cli.json)?,
        Command::Openapi => output::raw(format!("{:#}\n", crate::server::api::openapi()).as_bytes())?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "statehouse", &mut script);
            output::raw(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
