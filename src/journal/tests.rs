use std::path::Path;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::*;
use crate::disk::RealDisk;
use crate::env::Env;
use crate::event::BatchBuilder;
use crate::limits::Sizes;
use crate::sim::disk::{FakeDisk, Platter};
use crate::sim::{Process, World, simulate};
use crate::store::RealStores;
use crate::testing::{mutate, seeds};

const LIMITS: Limits =
    Limits { capacity: 1000, keep_alive: Duration::from_secs(3), min_free_bytes: 0, max_bytes: None };

fn open(world: &Arc<World>, platter: &Arc<Mutex<Platter>>) -> (Arc<Process>, Arc<Channel>) {
    open_with(world, platter, 200)
}

fn open_with(world: &Arc<World>, platter: &Arc<Mutex<Platter>>, segment: usize) -> (Arc<Process>, Arc<Channel>) {
    let process = Process::new(world, Arc::default());
    let sizes = Sizes {
        segment,
        ledger: 512,
        records_in_memory: 0,
        store_budget: 0,
        file_buffers: 0,
        open_files: 0,
        connections: 0,
    };
    let env = Env {
        machine: process.clone(),
        disk: Arc::new(FakeDisk(platter.clone(), process.clone())),
        stores: Arc::new(RealStores::new(Arc::default())),
        sizes,
    };
    (
        process,
        super::open(&env, &Settings { name: "c".into(), dir: "/j".into(), kind: Kind::File, limits: LIMITS }).unwrap(),
    )
}

/// Twelve records of four events each, whose bodies count up. Three records fill a segment.
async fn filled(world: &Arc<World>) -> Arc<Mutex<Platter>> {
    let platter = Arc::default();
    let (process, channel) = open(world, &platter);
    for first in (0..48).step_by(4) {
        let mut batch = BatchBuilder::default();
        (first..first + 4).for_each(|number| batch.push(&[("k", "v")], &[number]));
        channel.append(batch.finish(), 0).await.unwrap().publish();
    }

    channel.save().await;
    process.kill();
    platter
}

/// Delivers the events that `wanted` picks, and keeps the others claimed.
async fn deliver(channel: &Arc<Channel>, wanted: impl Fn(u8) -> bool) -> (Vec<u8>, Claim) {
    let (mut bodies, mut done, mut kept) = (Vec::new(), channel.empty_claim(), channel.empty_claim());
    while tokio::time::timeout(Duration::from_secs(5), channel.readable()).await.is_ok() {
        let mut taken = channel.take().unwrap();
        for event in taken.batch().clone().events() {
            bodies.extend(event.body.iter().filter(|body| wanted(**body)));
            taken.hand_next_to(if wanted(event.body[0]) { &mut done } else { &mut kept }, None);
        }
    }
    assert_eq!(channel.backlog(), 0);
    channel.discard(done);
    (bodies, kept)
}

fn edit(platter: &Mutex<Platter>, name: &str, change: impl FnOnce(&mut Vec<u8>)) {
    change(&mut platter.lock().file(&Path::new("/j").join(name)).unwrap().lock().now);
}

fn segment_bytes(platter: &Mutex<Platter>, extension: &str) -> usize {
    let platter = platter.lock();
    platter
        .paths()
        .iter()
        .filter(|path| path.extension().is_some_and(|own| own == extension))
        .map(|path| platter.file(path).unwrap().lock().now.len())
        .sum()
}

#[test]
fn a_damaged_record_costs_only_its_own_events_and_its_segment_is_kept() {
    for offset in [73 + 10, 73 + 50] {
        simulate(0, 0, async |world| {
            let platter = filled(&world).await;
            edit(&platter, "00000000000000000012.segment", |bytes| bytes[offset] ^= 1);
            let channel = open(&world, &platter).1;
            assert_eq!(deliver(&channel, |_| true).await.0, (0..16).chain(20..48).collect::<Vec<_>>());
            assert_eq!(channel.stats.lost.get(), 4);
            channel.close().await;
            assert_eq!((segment_bytes(&platter, "damaged"), segment_bytes(&platter, "segment")), (219, 0));
        });
    }
}

#[test]
fn a_bad_sector_costs_only_the_records_that_it_touches() {
    for (bad, lost) in [(25_000, 2..3), (20_100, 1..3)] {
        simulate(0, 0, async |world| {
            let platter = Arc::default();
            let (process, channel) = open_with(&world, &platter, 1 << 20);
            for number in 0..5 {
                let mut batch = BatchBuilder::default();
                batch.push(&[("k", "v")], &[number; 10_000]);
                channel.append(batch.finish(), 0).await.unwrap().publish();
            }
            process.kill();
            platter.lock().file(Path::new("/j/00000000000000000000.segment")).unwrap().lock().bad = Some(bad);
            let mut bodies = deliver(&open(&world, &platter).1, |_| true).await.0;
            bodies.dedup();
            assert_eq!(bodies, (0..5).filter(|number| !lost.contains(number)).collect::<Vec<_>>());
        });
    }
}

#[test]
fn one_copy_of_the_ledger_is_enough_and_without_any_nothing_is_lost() {
    for (broken, first) in [(&["ledger.a"][..], 2), (&["ledger.b"], 2), (&["ledger.a", "ledger.b"], 0)] {
        simulate(0, 0, async |world| {
            let platter = filled(&world).await;
            let (process, channel) = open(&world, &platter);
            deliver(&channel, |body| body < 2).await;
            channel.save().await;
            process.kill();
            broken.iter().for_each(|copy| edit(&platter, copy, |bytes| bytes[30] ^= 1));
            assert_eq!(deliver(&open(&world, &platter).1, |_| true).await.0, (first..48).collect::<Vec<_>>());
        });
    }
}

#[test]
fn a_bad_sector_in_one_copy_of_the_ledger_is_written_over() {
    simulate(0, 0, async |world| {
        let platter = filled(&world).await;
        let copy = platter.lock().file(Path::new("/j/ledger.a")).unwrap();
        copy.lock().bad = Some(10);
        assert_eq!(deliver(&open(&world, &platter).1, |_| true).await.0, (0..48).collect::<Vec<_>>());
        assert_eq!(copy.lock().bad, None);
    });
}

#[test]
fn a_disk_that_fails_as_a_whole_and_comes_back_costs_no_event() {
    simulate(0, 0, async |world| {
        let platter = filled(&world).await;
        let channel = open(&world, &platter).1;
        let segment = platter.lock().file(Path::new("/j/00000000000000000000.segment")).unwrap();
        (segment.lock().bad, platter.lock().refuses_renames) = (Some(0), true);
        assert!(tokio::time::timeout(Duration::from_secs(5), channel.readable()).await.is_err());
        assert!(channel.stats.take_errors.get() > 0);
        (segment.lock().bad, platter.lock().refuses_renames) = (None, false);
        assert_eq!(deliver(&channel, |_| true).await.0, (0..48).collect::<Vec<_>>());
    });
}

#[test]
fn a_reject_file_that_is_moved_away_gets_no_more_lines() {
    simulate(0, 0, async |world| {
        let platter = filled(&world).await;
        let channel = open(&world, &platter).1;
        let reject = async |body: &[u8]| {
            let mut event = BatchBuilder::default();
            event.push(&[("k", "v")], body);
            let reject = Reject { received_ms: 0, sink: "k".into(), reason: "why".into(), event: event.finish().bytes };
            channel.reject(vec![reject], &mut channel.empty_claim()).await.unwrap()
        };
        reject(b"first").await;
        let (file, moved) = (channel.dir.join(REJECT_FILE), channel.dir.join("moved"));
        let operator = async {
            // This branch is polled whenever the other is, so it runs before the save has ended.
            std::future::poll_fn(|_| {
                if channel.ledger().rejects_len().is_some() {
                    std::task::Poll::Ready(())
                } else {
                    std::task::Poll::Pending
                }
            })
            .await;
            channel.env.disk.rename(&file, &moved).unwrap();
        };
        futures::join!(reject(b"second"), operator);
        let body = |path: &Path| {
            serde_json::from_slice::<RejectLine>(&platter.lock().file(path).unwrap().lock().now)
                .unwrap()
                .event
                .body()
                .unwrap()
        };
        assert_eq!([body(&moved), body(&file)], [&b"first"[..], b"second"]);
    });
}

#[test]
fn a_journal_that_is_nearly_full_keeps_its_segment() {
    simulate(0, 0, async |world| {
        let platter = filled(&world).await;
        let channel = open(&world, &platter).1;
        channel.set_limits(Limits { max_bytes: Some(channel.overview().bytes + 90), ..LIMITS });
        let mut batch = BatchBuilder::default();
        batch.push(&[("k", "v")], b"x");
        channel.append(batch.finish(), 0).await.unwrap().publish();
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert!(
            channel.limits().short_of_disk(channel.usage()) && channel.full().is_none() && channel.log.has_active()
        );
    });
}

#[test]
fn a_few_parked_events_pin_little_space_and_keep_their_numbers() {
    simulate(0, 0, async |world| {
        let platter = filled(&world).await;
        let (process, channel) = open(&world, &platter);
        let _parked = deliver(&channel, |body| body % 12 != 5).await;
        world.until("the rewrite", || segment_bytes(&platter, "segment") == 4 * 53).await;
        process.kill();
        assert_eq!(deliver(&open(&world, &platter).1, |_| true).await.0, [5, 17, 29, 41]);
    });
}

#[test]
fn no_damage_causes_a_panic_a_hang_or_a_wrong_event() {
    for mut random in seeds(1000) {
        simulate(0, 0, async |world| {
            let platter = filled(&world).await;
            for _ in 0..random.usize(1..4) {
                let name = random
                    .choice(["ledger.a", "ledger.b", "00000000000000000000.segment", "00000000000000000036.segment"])
                    .unwrap();
                edit(&platter, name, |bytes| {
                    *bytes = mutate(
                        &mut random,
                        &[&bytes[..bytes.len().min(if name.len() < 9 { 80 } else { 999 })], &[0]].concat(),
                    )
                });
            }
            let bodies = deliver(&open(&world, &platter).1, |_| true).await.0;
            assert!(
                bodies.is_sorted_by(|one, next| one < next) && (12..36).all(|body| bodies.contains(&body)),
                "{bodies:?}"
            );
        });
    }
}

#[test]
fn a_later_format_is_refused_by_name() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("id-7f3a9c01.v3"), "").unwrap();
    let env = Env {
        machine: Arc::new(crate::env::RealMachine),
        disk: Arc::new(RealDisk),
        stores: Arc::new(RealStores::new(Arc::default())),
        sizes: Sizes::for_descriptors(1024),
    };
    let opened =
        super::open(&env, &Settings { name: "c".into(), dir: dir.path().into(), kind: Kind::File, limits: LIMITS });
    assert!(opened.err().unwrap().to_string().contains("format version 3"));
}

#[test]
fn every_handle_is_safe_to_drop() {
    simulate(0, 0, async |world| {
        let channel = open(&world, &filled(&world).await).1;
        let mut batch = BatchBuilder::default();
        batch.push(&[("k", "v")], &[48]);
        drop(channel.append(batch.finish(), 0));
        channel.readable().await;
        let (mut taken, mut claim) = (channel.take().unwrap(), channel.empty_claim());
        taken.hand_next_to(&mut claim, Some(7));
        drop(taken);
        assert_eq!(deliver(&channel, |_| true).await.0, (1..49).collect::<Vec<_>>());
        assert!(channel.finished_below(channel.end(), 6) && !channel.finished_below(channel.end(), 7));
        drop(claim);
        assert_eq!(deliver(&channel, |_| true).await.0, [0]);
        assert!(channel.finished_below(channel.end(), 7));
    });
}
