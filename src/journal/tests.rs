use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::rejects::{Reject, RejectFile, RejectLine};
use super::*;
use crate::base::budget::Budget;
use crate::base::env::Env;
use crate::base::event::{BatchBuilder, RejectStage, Rejection};
use crate::base::limits::Sizes;
use crate::sim::disk::{FakeDisk, Platter};
use crate::sim::{Process, World, simulate};
use crate::testing::{mutate, seeds};

const LIMITS: Limits = Limits { capacity: 1000, keep_alive: Duration::from_secs(3), ..Limits::NONE };

const SIZES: Sizes = Sizes {
    part: 0,
    row_group: 0,
    segment: 200,
    ledger: 512,
    records_in_memory: 0,
    writing_ahead: 0,
    large_record: 1 << 20,
    window: 1,
    store_budget: 0,
    file_buffers: 0,
    writing: 0,
    writing_streamable: 0,
    all_files: 0,
    open_files: 0,
    streamed_files: 0,
    connections: 0,
};

fn open(world: &Arc<World>, platter: &Arc<Mutex<Platter>>) -> (Arc<Process>, Arc<Channel>) {
    open_with(world, platter, SIZES.segment)
}

fn open_with(world: &Arc<World>, platter: &Arc<Mutex<Platter>>, segment: usize) -> (Arc<Process>, Arc<Channel>) {
    let process = Process::new(world, Arc::default());
    let channel = try_to_open(&process, platter, Sizes { segment, ..SIZES }, &Budget::new(0)).unwrap();
    (process, channel)
}

/// Twelve records of four events each, whose bodies count up. Three records fill a segment.
async fn filled(world: &Arc<World>) -> Arc<Mutex<Platter>> {
    let platter = Arc::default();
    let (process, channel) = open(world, &platter);
    for first in (0..48).step_by(4) {
        let mut batch = BatchBuilder::default();
        for number in first..first + 4 {
            batch.push(&[("k", "v")], &[number]);
        }
        channel.append(batch.finish(), 0, Default::default()).await.unwrap().publish();
    }

    channel.save().await;
    process.kill();
    platter
}

/// Delivers the events that `wanted` picks, and keeps the others claimed.
async fn deliver(channel: &Arc<Channel>, wanted: impl Fn(u8) -> bool) -> (Vec<u8>, Claim) {
    let mut bodies = Vec::new();
    let mut done = channel.empty_claim();
    let mut kept = channel.empty_claim();
    while tokio::time::timeout(Duration::from_secs(5), channel.readable()).await.is_ok() {
        let mut taken = channel.take().unwrap();
        for (index, event) in (0..).zip(taken.batch().clone().events()) {
            bodies.extend(event.body.iter().filter(|body| wanted(**body)));
            taken.hand_to(index, if wanted(event.body[0]) { &mut done } else { &mut kept }, None);
        }
    }
    assert_eq!(channel.backlog(), 0);
    channel.discard(done, Fate::Stored);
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
    for offset in [74 + 10, 74 + 50] {
        simulate(0, 0, async |world| {
            let platter = filled(&world).await;
            edit(&platter, "00000000000000000012.segment", |bytes| bytes[offset] ^= 1);
            let channel = open(&world, &platter).1;
            assert_eq!(deliver(&channel, |_| true).await.0, (0..16).chain(20..48).collect::<Vec<_>>());
            assert_eq!(channel.stats.lost.get(), 4);
            channel.close().await;
            assert_eq!((segment_bytes(&platter, "damaged"), segment_bytes(&platter, "segment")), (222, 0));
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
                channel.append(batch.finish(), 0, Default::default()).await.unwrap().publish();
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
            for copy in broken.iter() {
                edit(&platter, copy, |bytes| bytes[30] ^= 1);
            }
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
        segment.lock().bad = Some(0);
        platter.lock().refuses_renames = true;
        assert!(tokio::time::timeout(Duration::from_secs(5), channel.readable()).await.is_err());
        assert!(channel.stats.take_errors.get() > 0);
        segment.lock().bad = None;
        platter.lock().refuses_renames = false;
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
            let rejection = Rejection::at(RejectStage::Sink, "why");
            let reject = Reject { received_ms: 0, sink: None, rejection, event: event.finish().bytes };
            rejects::append(&channel, RejectFile::Rejects, vec![reject], &mut channel.empty_claim()).await.unwrap()
        };
        reject(b"first").await;
        let file = channel.dir.join(RejectFile::Rejects.name());
        let moved = channel.dir.join("moved");
        let operator = async {
            // With this seed, the save takes long enough for the rename to fall into it.
            while rejects::changes::CHANGES.keys(&channel.sections()).next().is_none() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            channel.env.disk.rename(&file, &moved).unwrap();
        };
        tokio::time::timeout(Duration::from_secs(5), async { futures::join!(reject(b"second"), operator) })
            .await
            .unwrap();
        let body = |path: &Path| {
            serde_json::from_slice::<RejectLine>(&platter.lock().file(path).unwrap().lock().now).unwrap().body.unwrap()
        };
        assert_eq!([body(&moved), body(&file)], ["first", "second"]);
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
        channel.append(batch.finish(), 0, Default::default()).await.unwrap().publish();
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
        world.until("the rewrite", || segment_bytes(&platter, "segment") == 4 * 54).await;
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
    std::fs::write(dir.path().join("id-7f3a9c01.v4"), "").unwrap();
    let env = Env::real(Sizes::for_descriptors(1024));
    let opened = super::open(
        &env,
        &Arc::new(crate::journal::replies::ReplyMarks::off()),
        &Settings { name: "c".into(), dir: dir.path().into(), kind: Kind::File, limits: LIMITS },
    );
    assert!(opened.err().unwrap().to_string().contains("format version 4"));
}

#[test]
fn every_handle_is_safe_to_drop() {
    simulate(0, 0, async |world| {
        let channel = open(&world, &filled(&world).await).1;
        let mut batch = BatchBuilder::default();
        batch.push(&[("k", "v")], &[48]);
        drop(channel.append(batch.finish(), 0, Default::default()));
        channel.readable().await;
        let mut taken = channel.take().unwrap();
        let mut claim = channel.empty_claim();
        taken.hand_to(0, &mut claim, Some(Awaited { period_end: 7, directory: &"/d".into() }));
        drop(taken);
        assert_eq!(deliver(&channel, |_| true).await.0, (1..49).collect::<Vec<_>>());
        assert!(channel.routed_below(channel.end()) && channel.claims().periods[0].end == 7);
        drop(claim);
        assert_eq!(deliver(&channel, |_| true).await.0, [0]);
        assert!(channel.claims().periods.is_empty());
    });
}

fn try_to_open(
    process: &Arc<Process>,
    platter: &Arc<Mutex<Platter>>,
    sizes: Sizes,
    large_records: &Arc<Budget>,
) -> std::io::Result<Arc<Channel>> {
    let env = Env {
        machine: process.clone(),
        disk: Arc::new(FakeDisk(platter.clone(), process.clone())),
        sizes,
        large_buffers: large_records.clone(),
    };
    super::open(
        &env,
        &Arc::new(crate::journal::replies::ReplyMarks::off()),
        &Settings { name: "c".into(), dir: "/j".into(), kind: Kind::File, limits: LIMITS },
    )
}

fn contents(platter: &Mutex<Platter>) -> Vec<(std::path::PathBuf, Vec<u8>)> {
    let platter = platter.lock();
    platter.paths().into_iter().map(|path| (path.clone(), platter.file(&path).unwrap().lock().now.clone())).collect()
}

#[test]
fn a_ledger_that_may_be_whole_is_never_written_over() {
    for unreadable in [true, false] {
        simulate(0, 0, async |world| {
            let platter = filled(&world).await;
            for copy in ["ledger.a", "ledger.b"] {
                if unreadable {
                    platter.lock().file(&Path::new("/j").join(copy)).unwrap().lock().bad = Some(10);
                } else {
                    edit(&platter, copy, |bytes| {
                        let len = u32::from_le_bytes(bytes[12..16].try_into().unwrap()) as usize;
                        bytes[24..24 + len].fill(0xff);
                        let checksum = crc32fast::hash(&bytes[16..24 + len]);
                        bytes[8..12].copy_from_slice(&checksum.to_le_bytes());
                    });
                }
            }
            let before = contents(&platter);
            let refusal =
                try_to_open(&Process::new(&world, Arc::default()), &platter, SIZES, &Budget::new(0)).err().unwrap();
            assert!(
                refusal.to_string().contains("nothing has been changed") && contents(&platter) == before,
                "{refusal}"
            );
        });
    }
}

#[test]
fn a_save_costs_what_has_changed() {
    simulate(0, 0, async |world| {
        let platter = Arc::<Mutex<Platter>>::default();
        let sizes = Sizes { ledger: 4 << 20, ..SIZES };
        let channel = try_to_open(&Process::new(&world, Arc::default()), &platter, sizes, &Budget::new(0)).unwrap();
        let add = |number: u32| {
            channel.ledger().directory_awaits_marker(ledger::Announcement {
                path: "/t/%{k}".into(),
                directory: format!("/t/{number:040}"),
                period: crate::java::time::Period { start: 0, end: 1 },
            })
        };
        (0..20_000).for_each(add);
        channel.save().await;
        let before = platter.lock().bytes_written;
        for number in 20_000..22_000 {
            add(number);
            channel.save().await;
        }
        // Two pages for each save, and now and then the whole ledger of 1 MB.
        assert!(platter.lock().bytes_written - before < 2000 * 4 * crate::base::disk::PAGE);
        assert_eq!(
            inspect::read_ledger(&*channel.env.disk, &channel.dir).unwrap().periods("/t/%{k}").directories.len(),
            22_000
        );
    });
}

#[test]
fn channels_read_large_records_one_at_a_time() {
    simulate(0, 0, async |world| {
        let large_records = Budget::new(0);
        let sizes = Sizes { large_record: 10, ..SIZES };
        let process = Process::new(&world, Arc::default());
        let one = try_to_open(&process, &filled(&world).await, sizes, &large_records).unwrap();
        let other = try_to_open(&process, &filled(&world).await, sizes, &large_records).unwrap();
        let gets_a_turn =
            async |channel: &Channel| tokio::time::timeout(Duration::from_secs(5), channel.readable()).await.is_ok();
        assert!(gets_a_turn(&one).await);
        let taken = one.take().unwrap();
        assert!(!gets_a_turn(&other).await);
        drop(taken);
        // The first channel reads ahead, and gives up its permit as nobody takes that record.
        assert_eq!(deliver(&other, |_| true).await.0, (0..48).collect::<Vec<_>>());
    });
}

#[test]
fn records_in_memory_outlive_their_segment() {
    simulate(0, 0, async |world| {
        let platter = Arc::default();
        let sizes = Sizes { segment: 1 << 20, records_in_memory: 7000, ..SIZES };
        let channel = try_to_open(&Process::new(&world, Arc::default()), &platter, sizes, &Budget::new(0)).unwrap();
        for (number, len) in [(0, 9000), (1, 1), (2, 1), (3, 1), (4, 1)] {
            let mut batch = BatchBuilder::default();
            batch.push(&[("k", "v")], &vec![number; len]);
            channel.append(batch.finish(), 0, Default::default()).await.unwrap().publish();
        }
        edit(&platter, "00000000000000000000.segment", Vec::clear);
        assert_eq!((deliver(&channel, |_| true).await.0, channel.stats.lost.get()), (vec![1, 2, 3], 2));
    });
}

#[test]
fn the_migration_from_format_1_survives_a_kill_and_a_power_loss_at_every_step() {
    for mut random in seeds(200) {
        simulate(random.u64(..), 0, async |world| {
            let platter = Arc::<Mutex<Platter>>::default();
            for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/data/millpond"))
                .unwrap()
                .map(Result::unwrap)
            {
                platter.lock().put(&Path::new("/j").join(file.file_name()), std::fs::read(file.path()).unwrap());
            }
            let account = |ledger: &ledger::Ledger| (ledger.undelivered().clone(), ledger.files().clone());
            let process = Process::new(&world, Arc::default());
            let before = account(&inspect::read_ledger(&FakeDisk(platter.clone(), process), Path::new("/j")).unwrap());
            for _ in 0..3 {
                let process = Process::new(&world, Arc::default());
                process.die_after(random.i64(0..16));
                let _ = try_to_open(&process, &platter, SIZES, &Budget::new(0));
                process.kill();
                if random.bool() {
                    platter.lock().lose_power(&world);
                }
            }
            let channel = open(&world, &platter).1;
            assert_eq!((channel.id().to_string(), account(&channel.ledger())), ("9f0d807c".to_owned(), before));
            assert_eq!(deliver(&channel, |_| true).await.0, b"parked 1parked 2");
        });
    }
}

#[test]
fn a_batch_does_not_overtake_one_whose_sender_has_its_answer() {
    let record = |first: u64| {
        let mut batch = BatchBuilder::default();
        batch.push(&[("k", "v")], b"x");
        let mut record = record::Record::new(batch.finish(), 0);
        record.numbers = first..first + 1;
        record
    };
    let mut delivery = delivery::Delivery::new(Default::default(), usize::MAX);
    for first in 0..2 {
        delivery.append_begun(1);
        delivery.appended(&record(first));
        delivery.answer_begins(first);
    }
    delivery.published(record(1));
    assert!(delivery.next() == delivery::Next::Nothing && delivery.take().is_none());
    delivery.published(record(0));
    let order: Vec<_> = std::iter::from_fn(|| delivery.take()).map(|taken| taken.record.numbers.start).collect();
    assert_eq!(order, [0, 1]);
}
