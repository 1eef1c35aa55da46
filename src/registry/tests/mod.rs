//! Faults in the object store, at every operation of a publish, a cast, a delete, a collection and a recovery.

mod faulty;
mod fixture;

use fixture::{Fixture, at_every_operation};

use super::{Error, Options};
use crate::chunks::ChunkError;
use crate::manifest::Casting;
use crate::records::Target;

fn plain() -> Options {
    Options::default()
}

fn as_prod() -> Options {
    Options { alias: vec!["prod".parse().unwrap()], ..plain() }
}

fn cast_only() -> Options {
    let casting = Casting { dtype: Some(Target::Fp16), ..Casting::default() };
    Options { casting, keep_original: Some(false), wait: Some(false), ..plain() }
}

async fn lose_the_database(fixture: &mut Fixture) {
    let database = fixture.new_database();
    assert!(fixture.recover_into(database).await.unwrap().ok);
}

async fn prod(fixture: &Fixture) -> i64 {
    fixture.registry.models.version(&"m@prod".parse().unwrap()).await.unwrap().version
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publish_or_a_delete_that_was_acknowledged_outlives_the_database() {
    at_every_operation(12, async |fixture, operation| {
        let first = fixture.publish(0, plain()).await.unwrap();
        fixture.faulty.arm(operation);
        let published = fixture.publish(1, as_prod()).await;
        let deleted = fixture.delete(&first).await;
        let reached = fixture.faulty.disarm();
        assert!(reached || (published.is_ok() && deleted.is_ok()));
        fixture.verify().await;
        lose_the_database(fixture).await;
        assert!(published.is_err() || prod(fixture).await == 2);
        reached
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cast_succeeds_at_its_next_attempt() {
    at_every_operation(4, async |fixture, operation| {
        fixture.publish(0, cast_only()).await.unwrap();
        fixture.faulty.arm(operation);
        fixture.work().await;
        fixture.faulty.disarm()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_collection_deletes_nothing_that_a_recovery_needs() {
    at_every_operation(15, async |fixture, operation| {
        let first = fixture.publish(0, plain()).await.unwrap();
        fixture.publish(1, plain()).await.unwrap();
        fixture.publish(2, cast_only()).await.unwrap();
        fixture.delete(&first).await.unwrap();
        // The second version's bases are now dead, and the third's record will name an original that is gone.
        fixture.work().await;
        fixture.faulty.arm(operation);
        let collected = fixture.collect().await;
        let reached = fixture.faulty.disarm();
        if !reached {
            // Two originals, each with its three tensors and its manifest. The bytes between tensors are shared.
            assert_eq!(collected.unwrap().chunks, 8);
        }
        fixture.verify().await;
        lose_the_database(fixture).await;
        reached
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recovery_can_be_run_again() {
    at_every_operation(15, async |fixture, operation| {
        fixture.publish(0, plain()).await.unwrap();
        fixture.publish(1, as_prod()).await.unwrap();
        let database = fixture.new_database();
        fixture.faulty.arm(operation);
        let first = fixture.recover_into(database).await;
        let reached = fixture.faulty.disarm();
        if first.is_err() && fixture.switch_to(database).await.is_ok() {
            assert!(matches!(fixture.collect().await, Err(Error::Chunks(ChunkError::Behind))));
        }
        assert!(fixture.recover_into(database).await.unwrap().ok);
        assert_eq!(prod(fixture).await, 2);
        reached
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_old_database_collects_nothing_and_reuses_no_number() {
    at_every_operation(25, async |fixture, operation| {
        let first = fixture.publish(0, plain()).await.unwrap();
        let backup = fixture.back_up().await;
        fixture.publish(1, as_prod()).await.unwrap();
        fixture.delete(&first).await.unwrap();
        fixture.collect().await.unwrap();

        fixture.faulty.arm(operation);
        if fixture.switch_to(backup).await.is_ok() {
            assert!(fixture.collect().await.is_err());
            // The backup believes that it has these bytes.
            assert!(fixture.publish(0, plain()).await.ok().is_none_or(|version| version.version == 3));
            fixture.registry.maintain.recover().await.ok();
        }
        let reached = fixture.faulty.disarm();
        assert!(fixture.recover_into(backup).await.unwrap().ok);
        assert_eq!(prod(fixture).await, 2);
        reached
    })
    .await;
}
