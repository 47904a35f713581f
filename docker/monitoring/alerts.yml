# Prometheus alert rules. If the scrape job is not called millpond, MillpondDown ends by itself after a day.
groups:
  - name: millpond
    rules:
      - alert: MillpondDown
        expr: up{job="millpond"} == 0 or (up == 0 and on (job, instance) max_over_time(millpond_build_info[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Millpond on {{ $labels.instance }} does not answer
          description: >-
            Senders fail over or queue. Read the last lines of its log, and start it again with the same journal: it
            finishes its open files and delivers the rest by itself. Do not delete the journal or the .tmp files. If
            its disk is gone for good, run `millpond retire` and `millpond recover --journal`.

      - alert: MillpondRefusesSenders
        expr: increase(millpond_source_refused_batches_total[5m]) > 0 or millpond_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Millpond on {{ $labels.instance }} turns senders away
          description: >-
            Nothing is lost while the senders have room. `millpond status` says which limit is reached, or which port
            it cannot open. If a sink is paused, fix HDFS. To buy time, raise capacity or maxJournalBytes in the
            file, which takes effect without a restart.

      - alert: MillpondSinkPaused
        expr: avg_over_time(millpond_sink_paused[2m]) > 0.5
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Sink {{ $labels.sink }} on {{ $labels.instance }} cannot reach its store
          description: >-
            Events wait in the journal. `millpond status` shows the error and its remedy: usually the NameNode, safe
            mode or Kerberos. Delivery resumes by itself within seconds, so Millpond needs no restart.

      - alert: MillpondDirectoryParked
        expr: millpond_sink_parked_directories > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Sink {{ $labels.sink }} on {{ $labels.instance }} cannot write some directories
          description: >-
            The other directories flow, but markers wait. `millpond status` names each directory with its error.
            Correct the permission or the quota, and its events are written once. If the path is wrong, correct
            hdfs.path, and they go to the new one.

      - alert: MillpondFileStuck
        expr: millpond_channel_stuck_files > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Channel {{ $labels.channel }} on {{ $labels.instance }} cannot finish some files
          description: >-
            Their events are safe, but keep an in-use name, and markers wait. `millpond status` names each file with
            its error: usually a permission, a quota, or the DataNodes of its last block. Millpond keeps trying. Do
            not move or delete the file.

      - alert: MillpondBacklogOld
        expr: millpond_channel_backlog_age_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Channel {{ $labels.channel }} on {{ $labels.instance }} is more than ten minutes behind
          description: >-
            After an outage this passes by itself; `millpond status --watch` shows whether the sink outruns the
            senders. If it does not, look for small rolls that make many files, for slow DataNodes, and for a channel
            without a sink.

      - alert: MillpondJournalFilling
        expr: >-
          millpond_channel_journal_bytes > 0.7 * millpond_channel_journal_limit_bytes
          or millpond_channel_disk_free_bytes < 2 * millpond_channel_disk_reserve_bytes
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The journal of channel {{ $labels.channel }} on {{ $labels.instance }} is running out of room
          description: >-
            At the limit, batches are refused. `millpond status` shows what takes the room: a backlog, parked events
            or the reject file. Fix the cause, retry or discard the rejects, or add space. Never delete a segment.

      - alert: MillpondRejectsEvents
        expr: millpond_fault{kind=~"REJECTS|REJECTS NOT SENT|MOSTLY REJECTS|PARTLY FULL"} > 0
        labels: {severity: warning}
        annotations:
          summary: Millpond on {{ $labels.instance }} has rejected events ({{ $labels.kind }})
          description: >-
            They are safe, beside the journal or under rejects.path. `millpond rejects` shows the reasons. Correct the
            sender or the configuration, and run `millpond rejects --retry`, adding `--header NAME=VALUE` where one
            was missing.

      - alert: MillpondEventsUnmatched
        expr: millpond_channel_unmatched_file_bytes > 0
        labels: {severity: warning}
        annotations:
          summary: Channel {{ $labels.channel }} on {{ $labels.instance }} keeps events that match no channel
          description: >-
            `millpond rejects` shows the values of the selector's header. Give them a mapping or set selector.default,
            and run `millpond rejects --retry`. If they are not wanted, set selector.unmatched = drop, and discard
            them. Past maxUnmatchedBytes, further ones are dropped.

      - alert: MillpondDropsEvents
        expr: increase(millpond_source_skipped_events_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Source {{ $labels.source }} on {{ $labels.instance }} drops the copies for an optional channel
          description: >-
            As in Flume, an optional channel misses the events that come while it is full. They cannot be brought back.
            `millpond status` names the channel. Fix its sink, raise its capacity, or make it required.

      - alert: MillpondSenderFails
        expr: millpond_source_failing_senders > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A sender keeps failing to call source {{ $labels.source }} on {{ $labels.instance }}
          description: >-
            Its events pile up in its own channel. `millpond status` names its address and the cause: usually the IP
            filter, TLS or compression that only one side has, or a batch that is too large.

      - alert: MillpondRepliesLost
        expr: increase(millpond_source_lost_replies_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: Senders miss replies of source {{ $labels.source }} on {{ $labels.instance }}
          description: >-
            Each of those batches may be stored twice. `millpond status` names the senders. Raise their
            request-timeout, and look for stalls of the collector's disk or of the network.

      - alert: MillpondTimesUnreadable
        expr: millpond_fault{kind="UNREADABLE TIMES"} > 0
        labels: {severity: warning}
        annotations:
          summary: Millpond on {{ $labels.instance }} files events by their time of receipt
          description: >-
            The event_time interceptor finds no time in them, so they may be in the wrong partition. `millpond status`
            shows a sample. Correct the interceptor's keys. If such events are expected, set its onFailure = receipt.

      - alert: MillpondEventsLate
        expr: millpond_fault{kind="LATE EVENTS"} > 0
        labels: {severity: warning}
        annotations:
          summary: Millpond on {{ $labels.instance }} adds events to directories that were complete
          description: >-
            Jobs that started at the marker have missed them. The log names the directories; run those jobs again.
            To wait for such events, raise partition.delay, or set partition.senderHeader.

      - alert: MillpondKafkaUnreachable
        expr: millpond_kafka_reachable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Source {{ $labels.source }} on {{ $labels.instance }} cannot reach Kafka
          description: >-
            Nothing is read, markers wait, and the lag is not known. `millpond status` shows the error: usually the
            brokers, the login or a missing topic. Reading resumes by itself.

      - alert: MillpondFilesThin
        expr: increase(millpond_store_thin_files_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Millpond on {{ $labels.instance }} keeps starting files with too few replicas
          description: >-
            New files fail on some DataNodes, so they start with fewer replicas, and get the rest after their close.
            Look for DataNodes that are frozen or full.

      - alert: MillpondJournalDamaged
        expr: millpond_channel_lost_events_total > 0
        labels: {severity: critical}
        annotations:
          summary: The journal of channel {{ $labels.channel }} on {{ $labels.instance }} is damaged
          description: >-
            The log says how many events were in the damaged part, and names the file, which is kept. The rest is
            delivered. Right after a power loss this may be a torn last batch, which its sender has sent again.
            Otherwise check the disk, and if it is failing, run `millpond drain` and replace it.

      - alert: MillpondPartitionOverdue
        expr: millpond_partition_overdue_seconds > 1200
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A period of {{ $labels.path }} is not complete on {{ $labels.instance }}
          description: >-
            Jobs that wait for its marker wait too. `millpond partitions -f FILE` says what for. A sender that is
            behind catches up by itself. Fix a parked directory. Start a dead collector again, as it may hold events;
            only if it will not return, run `millpond retire NAME`.

      - alert: MillpondSenderAwaited
        expr: millpond_partition_sender_awaited == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A period of {{ $labels.path }} waits for sender {{ $labels.sender }}
          description: >-
            It sent events before, and has sent none of the next period. Check that agent: what it still holds belongs
            in the period. At partition.maxDelay the marker comes without it, and the manifest names it as silent.

      - alert: MillpondPartitionUnannounced
        expr: millpond_partition_unannounced_directories > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Markers or commands for {{ $labels.path }} fail on {{ $labels.instance }}
          description: >-
            The directories are complete, but a manifest, a marker, the metastore or partition.command fails.
            `millpond status` has the error, with the last words of the command. Fix it; Millpond keeps trying, across
            restarts too.

      - alert: MillpondKafkaLag
        expr: millpond_kafka_lag_seconds > 600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Source {{ $labels.source }} on {{ $labels.instance }} is more than ten minutes behind Kafka
          description: >-
            Markers wait, and retention may remove records before they are read. Run `millpond status`. If a channel is
            full, fix its sink. If rebalances keep rising, look for the member that comes and goes. Otherwise add a
            collector to the group.

      - alert: MillpondConfigurationRefused
        expr: millpond_config_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Millpond on {{ $labels.instance }} refuses its changed file
          description: >-
            The old configuration still runs, but the next start would fail. Run `millpond check -f FILE`, and correct
            what it shows.

      - alert: MillpondNeedsAPerson
        expr: millpond_faults > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Millpond on {{ $labels.instance }} has a fault that does not pass by itself
          description: >-
            This also covers what no other rule does, such as a journal without a sink. Run `millpond status` there.
            Its first lines name each fault, with cause and remedy.
