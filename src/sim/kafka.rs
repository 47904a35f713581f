//! Stories about Kafka: lag and markers, full channels, retention, and the sink.

use std::sync::atomic::Ordering::Relaxed;

use super::cluster::Cluster;
use super::simulate;
use super::story::{Story, night};
use crate::kafka::Commit;

pub const SOURCE: &str = "type=org.apache.flume.source.kafka.KafkaSource kafka.bootstrap.servers=k kafka.topics=t \
    useFlumeEventFormat=true kafka.consumer.auto.offset.reset=earliest";
const DAY_MS: i64 = 86_400_000;

/// Topic `t` has three partitions. The story itself starts the collectors.
fn tell(nodes: usize, changes: &str, story: impl AsyncFnOnce(&Story)) {
    let sink = "type=hdfs channel=c hdfs.fileType=DataStream hdfs.rollCount=0 hdfs.rollSize=0 hdfs.rollInterval=3600 \
        hdfs.path=hdfs://nn/t/%Y%m%d partition.marker=_SUCCESS partition.command=hook";
    let lines = |prefix: &str, settings: &str| {
        settings.split(' ').map(|setting| format!("a.{prefix}{setting}\n")).collect::<String>()
    };
    let text = lines("", "sources=q channels=c sinks=k channels.c.type=file sources.q.channels=c")
        + lines("sources.q.", SOURCE).as_str()
        + lines("sinks.k.", sink).as_str()
        + changes;
    simulate(1, night("23:50:00"), async |world| {
        (0..3).for_each(|_| world.broker.lock().add_partition("t"));
        story(&Story { cluster: Cluster::new(world, nodes), text }).await;
    });
}

impl Story {
    async fn until_read(&self) {
        self.cluster.world.until("the group to read everything", || self.cluster.world.broker.lock().is_read()).await;
    }

    /// Starts a collector, takes HDFS away, and produces 20 records, for which its channel is to have no room.
    async fn fall_behind(&self) {
        self.start(0).await;
        self.until(night("23:51:00")).await;
        self.cluster.hdfs.lock().down = true;
        for _ in 0..20 {
            self.cluster.produce(0, self.now(), "p");
            self.until(self.now() + 5000).await;
        }
    }

    async fn end_exact(&self) {
        self.until_read().await;
        self.cluster.drain().await;
        self.cluster.assert_exact(&["/t/"]);
    }
}

#[test]
fn a_week_of_backlog_marks_each_day_once_and_in_order_with_nothing_late() {
    tell(
        2,
        "a.channels.c.capacity=10\na.sinks.k.partition.delay=5\na.sinks.k.partition.quiet=5\na.sinks.k.partition.maxDelay=10",
        async |story| {
            // The third partition is idle, and the second is read long before the first.
            for (partition, records) in [(0, 700), (1, 7)] {
                (0..records).for_each(|index| {
                    story.cluster.produce(partition, night("00:00:00") - 8 * DAY_MS + index * 7 * DAY_MS / records, "p")
                });
            }
            story.start(0).await;
            story.start(1).await;
            story.cluster.world.broker.lock().down = true;
            story.until(night("23:53:00")).await;
            story.cluster.world.broker.lock().down = false;
            story.until(night("23:58:00")).await;
            let days = ["0226", "0227", "0228", "0229", "0301", "0302", "0303"].map(|day| format!("/t/2024{day}"));
            assert!(days.iter().all(|day| story.marked(day) == Some(101)));
            let commands: Vec<_> = story
                .cluster
                .world
                .commands
                .lock()
                .iter()
                .map(|command| command.words[1].replace("hdfs://nn:8020", ""))
                .collect();
            assert_eq!(commands, days);
            assert_eq!([0, 1].map(|node| story.status(node).sinks[0].stats.late.get()), [0, 0]);
            story.end_exact().await;
        },
    );
}

#[test]
fn a_full_channel_pauses_fetching_in_the_group_and_holds_the_marker_past_max_delay() {
    tell(1, "a.channels.c.capacity=1\na.sources.q.batchSize=1", async |story| {
        story.fall_behind().await;
        story.until(night("01:00:00")).await;
        let view = story.status(0).sources.remove(0).kafka.unwrap();
        assert!(view.assigned.len() == 3 && view.lag_records() > 0 && view.lag_ms > 3_600_000);
        assert_eq!((view.group_lag_records, story.cluster.world.broker.lock().joins), (Some(view.lag_records()), 1));
        story.cluster.hdfs.lock().down = false;
        story.until(night("01:20:00")).await;
        assert_eq!(story.marked("/t/20240304"), Some(20));
        story.end_exact().await;
    });
}

#[test]
fn a_partition_that_the_brokers_forget_for_a_moment_still_counts_as_unread() {
    for topics in ["topics=t", "topics.regex=[tu]"] {
        tell(
            1,
            &format!("a.channels.c.capacity=1\na.sources.q.kafka.{topics}\na.sources.q.batchSize=1"),
            async |story| {
                if topics.contains('u') {
                    story.cluster.world.broker.lock().add_partition("u");
                }
                story.fall_behind().await;
                story.until(night("00:30:00")).await;
                let behind = || story.cluster.nodes[0].running().unwrap().1.sources()[0].source.behind();
                let before = behind();
                story.cluster.world.broker.lock().forgotten = Some("t");
                story.until(night("00:30:30")).await;
                assert!(before.as_secs() > 1800 && behind() > before, "{before:?}, then {:?}", behind());
            },
        );
    }
}

#[test]
fn what_retention_has_removed_is_counted_and_what_does_not_decode_is_rejected() {
    tell(1, "", async |story| {
        (0..10).for_each(|_| story.cluster.produce(0, story.now(), "p"));
        {
            let mut broker = story.cluster.world.broker.lock();
            let mut first = broker.logs.first_entry().unwrap();
            (first.get_mut().start, first.get_mut().records[9].as_mut().unwrap().value) = (7, b"plain".to_vec());
            let partition = first.key().clone();
            broker.commits.insert(partition, Commit { offset: 2, metadata: "of Flume".to_owned() });
        }
        story.start(0).await;
        story.until(night("23:51:00")).await;
        let status = story.status(0);
        let sink = &status.sinks[0].stats;
        assert_eq!((status.sources[0].stats.removed_records.get(), sink.stored.get(), sink.rejected.get()), (5, 2, 1));
    });
}

#[test]
fn a_reload_to_another_journal_and_other_topics_stays_exact() {
    tell(2, "", async |story| {
        story.cluster.world.broker.lock().add_partition("u");
        story.start(0).await;
        story.start(1).await;
        story.cluster.world.fault_rate.store(60, Relaxed);
        for round in 0..40 {
            (0..4).for_each(|partition| story.cluster.produce(partition, story.now(), "p"));
            story.cluster.world.pause(3000).await;
            let topics =
                if round % 8 < 4 { "a.sources.q.kafka.topics=t" } else { "a.sources.q.kafka.topics.regex=[tu]" };
            story
                .cluster
                .configure(round % 2, &format!("{}a.channels.c.dataDirs=/{}\n{topics}", story.text, round % 3))
                .await;
        }
        story.cluster.world.fault_rate.store(0, Relaxed);
        for node in [0, 1] {
            if story.cluster.nodes[node].running().is_none() {
                story.cluster.start(node, &format!("{}a.sources.q.kafka.topics=t,u", story.text), i64::MAX).await;
            }
        }
        story.end_exact().await;
    });
}

#[test]
fn the_sink_delivers_at_least_once_through_faults_and_kills() {
    let sink = "a.sinks.k.type=org.apache.flume.sink.kafka.KafkaSink\na.sinks.k.kafka.bootstrap.servers=k\n\
        a.sinks.k.kafka.topic=to-%{k}\na.sources.q.setTopicHeader=false";
    tell(1, sink, async |story| {
        let world = &story.cluster.world;
        world.broker.lock().add_partition("to-p");
        world.fault_rate.store(50, Relaxed);
        for _ in 0..20 {
            ["p", "p", "unknown"].iter().for_each(|key| story.cluster.produce(0, story.now(), key));
            story.cluster.start(0, &story.text, world.below(200) as i64).await;
            world.pause(10_000).await;
        }
        world.fault_rate.store(0, Relaxed);
        story.start(0).await;
        story.until(story.now() + 60_000).await;
        let broker = world.broker.lock();
        let sent = broker.logs.values().last().unwrap().records.iter().flatten().map(|record| &record.value);
        assert_eq!(sent.collect::<std::collections::BTreeSet<_>>().len(), 40);
        let channel = story.status(0).channels.remove(0);
        assert!(channel.undelivered == 0 && channel.reject_bytes > 0);
    });
}
