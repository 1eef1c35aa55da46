//! `gc`, `fsck`, `recover` and `token`: commands that work on the database and the store, beside any running servers.

use std::process::ExitCode;
use std::time::Duration;

use bytesize::ByteSize;
use serde_json::json;

use super::flags::duration;
use super::output;
use super::storage::Storage;
use crate::chunks::Collection;
use crate::records::TokenId;
use crate::registry::NewToken;

const ACTOR: &str = "command line";

#[derive(clap::Args)]
pub struct Gc {
    /// How long a deleted version can be restored, and how long its packs are then kept for downloads and backups
    #[arg(long, env = "STATEHOUSE_GC_GRACE", default_value = "24h", value_parser = duration)]
    grace: Duration,
    /// Report what would go, and change nothing
    #[arg(long, env = "STATEHOUSE_DRY_RUN")]
    dry_run: bool,
    /// Also scan every row, and list the store for objects that the database does not know
    #[arg(long, env = "STATEHOUSE_SWEEP")]
    sweep: bool,
    #[command(flatten)]
    storage: Storage,
}

impl Gc {
    pub async fn run(self, as_json: bool) -> anyhow::Result<()> {
        let Self { grace, dry_run, sweep, storage } = self;
        let maintain = storage.open_existing().await?.maintain;
        let collected = maintain.collect(&Collection { grace, dry_run, sweep }, ACTOR).await?;
        if as_json {
            output::json(&json!(collected))?;
            return Ok(());
        }
        let verb = if dry_run { "would delete" } else { "deleted" };
        collected.versions.iter().try_for_each(|version| output::text(&format!("{verb} {version}")))?;
        let purge = if dry_run { "would purge" } else { "purged" };
        output::text(&format!("{purge} {} deleted versions whose grace period is over", collected.purged))?;
        output::text(&format!(
            "{verb} {} chunks ({}), and {} objects ({})",
            collected.chunks,
            ByteSize(collected.chunk_bytes),
            collected.objects,
            ByteSize(collected.freed_bytes)
        ))?;
        output::text(&format!("{} wait in the trash", ByteSize(collected.trash_bytes)))?;
        Ok(())
    }
}

pub async fn fsck(storage: Storage, as_json: bool) -> anyhow::Result<ExitCode> {
    let checked = storage.open_existing().await?.maintain.fsck().await?;
    if as_json {
        output::json(&json!(checked))?;
    } else {
        output::text(&format!(
            "checked {} chunks ({}): {} damaged",
            checked.chunks,
            ByteSize(checked.bytes),
            checked.damaged_chunks
        ))?;
        if checked.rewritten_records > 0 {
            output::text(&format!("wrote {} damaged or missing records again", checked.rewritten_records))?;
        }
        checked.damaged_versions.iter().try_for_each(|version| {
            output::text(&format!("damaged: {version}; publish its file again to repair it"))
        })?;
    }
    Ok(if checked.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub async fn recover(storage: Storage, as_json: bool) -> anyhow::Result<ExitCode> {
    let recovered = storage.open_to_recover().await?.maintain.recover().await?;
    let code = if recovered.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    if as_json {
        output::json(&json!(recovered))?;
        return Ok(code);
    }
    output::text(&format!("versions found: {}; packs: {}", recovered.versions, recovered.packs))?;
    output::text(&format!(
        "versions restored or updated: {}; aliases: {}; chunks: {}",
        recovered.restored_versions, recovered.restored_aliases, recovered.restored_chunks
    ))?;
    for (label, names, remedy) in [
        ("deleted", recovered.deleted_versions, "as the bucket records"),
        ("damaged", recovered.damaged_versions, "put its objects back, publish its file again, or delete it"),
        ("unset", recovered.lost_aliases, "its version does not exist"),
        (
            "no index",
            recovered.unindexed_packs,
            "only a backup of the database can use it, so do not sweep before deciding",
        ),
        ("unreadable", recovered.damaged_records, "put it back, or delete it"),
    ] {
        names.iter().try_for_each(|name| output::text(&format!("{label}: {name}; {remedy}")))?;
    }
    if recovered.database_behind {
        output::text("nothing will be collected until that is done and this is run again")?;
    }
    Ok(code)
}

#[derive(clap::Args)]
pub struct Tokens {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    storage: Storage,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a token, and print it; it cannot be shown again
    Create(NewToken),
    /// List tokens
    List,
    /// Revoke a token, and the links that it signed
    Revoke {
        /// The id that `token list` shows
        id: TokenId,
    },
}

impl Tokens {
    pub async fn run(self, as_json: bool) -> anyhow::Result<()> {
        match self.action {
            Action::Create(new) => {
                let created = self.storage.open().await?.access.create_token(new, ACTOR).await?;
                let token = &created.details;
                eprintln!("made token {} (`{}`), with the {} scope", token.id, token.name, token.scope.name());
                output::either(as_json, &json!(created), &created.token)?;
            }
            Action::List => {
                let tokens = self.storage.open_existing().await?.access.tokens().await?;
                if as_json {
                    output::json(&json!({"items": tokens, "next": null}))?;
                    return Ok(());
                }
                output::text(&format!("{:<5} {:<24} {:<6} {:<24} MODELS", "ID", "NAME", "SCOPE", "EXPIRES"))?;
                for token in tokens {
                    let end = token
                        .revoked_at
                        .map(|_| "revoked".into())
                        .or(token.expires_at.map(String::from))
                        .unwrap_or("never".into());
                    let models = if token.models.is_empty() { "*".into() } else { token.models.join(",") };
                    output::text(&format!(
                        "{:<5} {:<24} {:<6} {end:<24} {models}",
                        token.id,
                        token.name,
                        token.scope.name()
                    ))?;
                }
            }
            Action::Revoke { id } => self.storage.open_existing().await?.access.revoke_token(id, ACTOR).await?,
        }
        Ok(())
    }
}
