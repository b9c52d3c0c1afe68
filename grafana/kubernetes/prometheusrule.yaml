# Written from prometheus/rules.yml by `python -m grafana.generator`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: mfu-meter
  labels:
    app.kubernetes.io/name: mfu-meter
spec:
  # Recording rules and alerts for mfu_meter. docs/dashboards.md explains them.
  # In a group, each rule sees what the rules above it have just recorded. A run is known by its job, its name and,
  # in Kubernetes, its namespace.
  groups:
    - name: mfu_meter
      interval: 1m
      rules:
        # 1 for each process that is running now. A live process's device time always grows, while the series
        # that a dead one left on a Pushgateway or in a textfile stand still. One that has been scraped
        # only once has had no time to grow.
        - record: process:mfu_meter_live:bool
          expr: |
            1 - mfu_meter_finished > 0
            and ignoring (outcome) (
              changes(mfu_meter_run_device_seconds[3m]) > 0 or count_over_time(mfu_meter_exit_wait_seconds[3m]) == 1
            )

        # Runs that are live and past a first step or call. Before that, a run's name and totals may be provisional.
        - record: run:mfu_meter_training_ranks:count
          expr: |
            count by (job, namespace, run) (
              process:mfu_meter_live:bool and (mfu_meter_steps_total > 0 or mfu_meter_last_step_timestamp_seconds)
            )

        # 1, with the labels that all of a run's processes share, such as its team. Each alert takes them from here.
        - record: run:mfu_meter_labels:info
          expr: |
            group without (instance, rank, pod, container, endpoint) (
              topk by (job, namespace, run) (1,
                mfu_meter_owner_info{rank="0"}
                or on (job, namespace, run) last_over_time(mfu_meter_owner_info{rank="0"}[70m])
                or on (job, namespace, run) last_over_time(mfu_meter_finished[70m])
              )
            )

        # The time between a process's last two scrapes: a counter's rise, over its rise per second. If it died
        # after one scrape, the scrapes that have failed since show it.
        - record: process:mfu_meter_scrape_interval_seconds:min
          expr: |
            min without (outcome) (
              (idelta(mfu_meter_run_device_seconds[3m]) > 0) / irate(mfu_meter_run_device_seconds[3m])
            )
            and last_over_time(mfu_meter_exit_wait_seconds[3m])
            or 0 * (count_over_time(mfu_meter_exit_wait_seconds[7m]) == 1 unless mfu_meter_exit_wait_seconds)
              + on (job, instance) group_left () 300 / count_over_time(up[5m])

        # 1 if this Prometheus scrapes the run too rarely to be sure of seeing it finish, and 0 if not. Taking the
        # least of ten minutes keeps a failed scrape from making the interval look longer.
        - record: run:mfu_meter_may_miss_finish:bool
          expr: |
            min by (job, namespace, run) (
              min_over_time(process:mfu_meter_scrape_interval_seconds:min[10m])
              > bool 0.9 * last_over_time(mfu_meter_exit_wait_seconds[7m])
            )

        # Runs that have other kinds of work than training: 1 if they train too, and 0 if they only do inference.
        - record: run:mfu_meter_trains:bool
          expr: |
            group by (job, namespace, run) (
              mfu_meter_kind_seconds_total{kind="train"} and ignoring (kind) process:mfu_meter_live:bool
            )
            or 0 * group by (job, namespace, run) (
              mfu_meter_kind_seconds_total and ignoring (kind) process:mfu_meter_live:bool
            )

        # How long a run with rollouts may show no progress, as when it waits for a server: three times a rollout's
        # mean wait, and at least an hour until three rollouts have ended.
        - record: run:mfu_meter_allowed_wait_seconds:max
          expr: |
            max by (job, namespace, run) (
              (
                3 * mfu_meter_kind_seconds_total{kind="rollout_wait"} / ignoring (kind) (mfu_meter_rollouts_total > 0)
                  > ignoring (kind) 3600 * (mfu_meter_rollouts_total < bool 3)
                or ignoring (kind) 3600 * (mfu_meter_rollouts_total < bool 3)
              )
              and ignoring (kind) process:mfu_meter_live:bool
            )

        - record: run:mfu_meter_timed_flops:rate10m
          expr: sum by (job, namespace, run) (rate(mfu_meter_timed_flops_total[10m]))

        - record: run:mfu_meter_timed_capacity_flops:rate10m
          expr: sum by (job, namespace, run) (rate(mfu_meter_timed_capacity_flops_total[10m]))

        - record: run:mfu_meter_timed_ideal_seconds:rate10m
          expr: sum by (job, namespace, run) (rate(mfu_meter_timed_ideal_seconds_total[10m]))

        - record: run:mfu_meter_timed_seconds:rate10m
          expr: sum by (job, namespace, run) (rate(mfu_meter_timed_seconds_total[10m]))

        - record: run:mfu_meter_mfu:ratio_rate10m
          expr: |
            run:mfu_meter_timed_ideal_seconds:rate10m / (run:mfu_meter_timed_seconds:rate10m > 0)

        - record: run:mfu_meter_bf16_mfu:ratio_rate10m
          expr: |
            sum by (job, namespace, run) (rate(mfu_meter_timed_bf16_ideal_seconds_total[10m]))
            / (run:mfu_meter_timed_seconds:rate10m > 0)

        - record: run:mfu_meter_train_kind_ideal_seconds:rate10m
          expr: sum by (job, namespace, run) (rate(mfu_meter_kind_ideal_seconds_total{kind="train"}[10m]))

        - record: run:mfu_meter_train_kind_seconds:rate10m
          expr: |
            sum by (job, namespace, run) (
              rate(mfu_meter_kind_seconds_total{kind="train"}[10m]) and mfu_meter_kind_ideal_seconds_total
            )

        # A job's goodput is its lowest rank's: the others wait for that one inside their steps.
        - record: run:mfu_meter_goodput_ratio:min
          expr: |
            min by (job, namespace, run) (
              mfu_meter_goodput_ratio and process:mfu_meter_live:bool and mfu_meter_steps_total > 0
            )

        - record: process:mfu_meter_train_seconds:rate10m
          expr: |
            sum without (phase) (rate(mfu_meter_phase_seconds_total{phase=~"step|data_wait|stall|other"}[10m])) > 0
            and process:mfu_meter_live:bool

        - record: process:mfu_meter_between_seconds_per_step:ratio_rate10m
          expr: |
            sum without (phase) (rate(mfu_meter_phase_seconds_total{phase=~"data_wait|other"}[10m]))
            / (rate(mfu_meter_steps_total[10m]) > 0)
            and process:mfu_meter_live:bool

        - record: process:mfu_meter_forward_seconds_per_step:ratio_rate10m
          expr: |
            rate(mfu_meter_step_part_seconds_total{part="forward"}[10m])
            / ignoring (part) (rate(mfu_meter_split_steps_total[10m]) > 0)
            and process:mfu_meter_live:bool

        - record: process:mfu_meter_rollout_seconds_per_step:ratio_rate10m
          expr: |
            sum without (kind) (rate(mfu_meter_kind_seconds_total{kind!="train"}[10m]))
            / (rate(mfu_meter_steps_total[10m]) > 0)
            and process:mfu_meter_live:bool

        # It needs no verdict of the meter's, and so also catches a loop that is busy but never steps.
        # Eval, checkpoints and users' phases advance while they are open, and get an hour. A step does not.
        # Passes that may be a rollout or evaluation advance the held seconds instead.
        - alert: TrainingStalled
          expr: |
            (
              time() - max by (job, namespace, run) (mfu_meter_last_step_timestamp_seconds)
                > 5 * sum by (job, namespace, run) (mfu_meter_step_duration_seconds_sum)
                    / clamp_min(sum by (job, namespace, run) (mfu_meter_step_duration_seconds_count), 1)
              and (
                sum by (job, namespace, run) (rate(mfu_meter_phase_seconds_total[5m])) < 1e-6
                  unless sum by (job, namespace, run) (changes(mfu_meter_held_seconds[5m])) > 0
                or time() - max by (job, namespace, run) (mfu_meter_last_step_timestamp_seconds) > 3600
              )
              and run:mfu_meter_training_ranks:count
              unless time() - max by (job, namespace, run) (mfu_meter_last_step_timestamp_seconds)
                <= run:mfu_meter_allowed_wait_seconds:max
              unless (
                run:mfu_meter_trains:bool == 0 and on (job, namespace, run) mfu_meter_phase_age_seconds{phase="other"}
              )
            )
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.run }} is alive, but its last step was {{ $value | humanizeDuration }} ago."
            description: >-
              Run `py-spy dump --pid PID` on a few ranks to see where they wait, and look for a rank that has
              died or an NCCL timeout in the logs. Then restart from the last checkpoint.

        - alert: TrainingNeverStarted
          expr: |
            (
              max by (job, namespace, run) (
                mfu_meter_phase_seconds_total{phase="startup"} and ignoring (phase) process:mfu_meter_live:bool
              ) > 3600
              unless run:mfu_meter_training_ranks:count
            )
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.run }} has been starting for {{ $value | humanizeDuration }} without a step."
            description: >-
              Check that all ranks have joined the process group, and that the data and the checkpoint can be
              read. `py-spy dump --pid PID` shows where a rank waits.

        # Runs that were live within the hour, under their own name: one that a checkpoint may still change does not
        # count. It reads the meter's series, since a short run may fall between two evaluations of these rules.
        - record: run:mfu_meter_was_live:bool
          expr: |
            group by (job, namespace, run) (
              (changes(mfu_meter_run_device_seconds[1h]) > 0 or count_over_time(mfu_meter_exit_wait_seconds[1h]) == 1)
              and ignoring (outcome) (
                last_over_time(mfu_meter_start_timestamp_seconds[1h])
                or last_over_time(mfu_meter_last_step_timestamp_seconds[1h])
                or last_over_time(mfu_meter_steps_total[1h]) > 0
              )
            )

        # When the run's newest process began, or a little later. What is older belongs to an earlier attempt.
        - record: run:mfu_meter_attempt_timestamp_seconds:max
          expr: |
            max by (namespace, run) (
              last_over_time(mfu_meter_start_timestamp_seconds[70m])
              or last_over_time(mfu_meter_last_step_timestamp_seconds[70m])
                - sum without (phase) (last_over_time(mfu_meter_phase_seconds_total{phase=~"startup|step"}[70m]))
            )

        # How the latest attempt closed, where that was seen: 1, with its `status`.
        - record: run:mfu_meter_ending:info
          expr: |
            group by (namespace, run, status) (
              (
                last_over_time(mfu_meter_end_timestamp_seconds[70m])
                or label_replace(
                  last_over_time(mfu_meter_last_step_timestamp_seconds[70m])
                  and last_over_time(mfu_meter_finished[70m]) == 1,
                  "status", "finished", "", ""
                )
              )
              >= on (namespace, run) group_left () run:mfu_meter_attempt_timestamp_seconds:max
            )

        # For an hour after a run has gone, unless it was seen to finish or stop: 1 if it must have crashed, and 0
        # if that is unknown. A finish also removes the run's files in discovery_dir, so a target that stays listed
        # there and is down has crashed.
        - record: run:mfu_meter_crashed:bool
          expr: |
            (
              run:mfu_meter_was_live:bool and on (namespace, run) run:mfu_meter_ending:info{status="failed"}
              or 0 * run:mfu_meter_was_live:bool and on (namespace, run) run:mfu_meter_ending:info{status="ended"}
              or group by (job, namespace, run) (
                last_over_time(mfu_meter_discovery_only{rank="0"}[70m])
                and on (job, instance) (up == 0 and max_over_time(up[4m]) == 0)
              )
              or 1 - last_over_time(run:mfu_meter_may_miss_finish:bool[70m])
              or run:mfu_meter_was_live:bool
            )
            and run:mfu_meter_was_live:bool
            unless on (namespace, run) process:mfu_meter_live:bool
            unless on (namespace, run) (
              run:mfu_meter_ending:info{status=~"finished|stopped"}
              unless on (namespace, run) run:mfu_meter_ending:info{status="failed"}
            )

        - alert: TrainingVanished
          expr: |
            (run:mfu_meter_crashed:bool == 1)
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.run }} stopped reporting without finishing."
            description: >-
              Look for a crash, a preemption or an out-of-memory kill in the job's log and its scheduler, and
              resume it. If it is still training, check that its metrics can reach Prometheus.

        # An attempt shows as a new series on rank 0, or as a counter that has begun again. All but the newest have
        # died, unless they were seen to close in good order.
        - alert: TrainingCrashLooping
          expr: |
            (
              sum by (job, namespace, run) (
                1 + max without (phase) (
                  resets(mfu_meter_phase_seconds_total{rank="0"}[1h]) or resets(mfu_meter_steps_total{rank="0"}[1h])
                )
              ) - 1
              - (
                sum by (job, namespace, run) (
                  1 + changes(mfu_meter_end_timestamp_seconds{rank="0", status!="failed"}[1h])
                )
                or 0 * run:mfu_meter_was_live:bool
              ) >= 3
              and run:mfu_meter_was_live:bool
              unless on (namespace, run) max_over_time(mfu_meter_finished[1h]) == 1
              unless (
                last_over_time(run:mfu_meter_may_miss_finish:bool[1h]) == 1
                unless sum by (job, namespace, run) (max_over_time(mfu_meter_restarts{rank="0"}[1h])) > 0
              )
            )
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.run }} has crashed {{ $value }} times within an hour."
            description: >-
              It is restarted, and dies again. Look in the log of one attempt for the cause, such as a checkpoint
              that cannot be loaded, a bad host or too little memory.

        - alert: TrainingNotResumed
          expr: |
            (
              run:mfu_meter_was_live:bool
              and on (namespace, run) run:mfu_meter_ending:info{status="stopped"}
              unless on (namespace, run) (process:mfu_meter_live:bool or run:mfu_meter_crashed:bool)
            )
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          for: 30m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.run }} was stopped short of its end, and has not been resumed."
            description: >-
              It closed in good order, as after a preemption or at a time limit. Check that it is queued again.

        - alert: TrainingEndUnknown
          expr: |
            (run:mfu_meter_crashed:bool == 0 unless on (namespace, run) run:mfu_meter_crashed:bool == 1)
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          for: 10m
          labels:
            severity: info
          annotations:
            summary: "{{ $labels.run }} has ended, for an unknown reason."
            description: >-
              Python hid its exit status, or it was scraped too rarely to tell a finish from a crash, so look in
              the job's log. End the script with sys.exit, and scrape every 30 s or faster, or push.

        # The past is the six hours up to 15 minutes ago, once that holds 15 minutes of steps. With other kinds of
        # work, MFU follows their mix, so that test needs ten rollouts in the ten minutes, and some training.
        # The last part is for any such run: the MFU of its training alone, over an hour, against the six before.
        - alert: TrainingMFUFallen
          expr: |
            (
              (
                run:mfu_meter_mfu:ratio_rate10m
                / (
                  sum_over_time(run:mfu_meter_timed_ideal_seconds:rate10m[6h] offset 15m)
                  / sum_over_time(run:mfu_meter_timed_seconds:rate10m[6h] offset 15m)
                ) < 0.8
                and count_over_time(run:mfu_meter_mfu:ratio_rate10m[6h] offset 15m) >= 15
                unless (
                  run:mfu_meter_trains:bool
                  unless (
                    run:mfu_meter_train_kind_seconds:rate10m > 0
                    and max by (job, namespace, run) (increase(mfu_meter_rollouts_total[10m])) >= 10
                  )
                )
                or
                sum_over_time(run:mfu_meter_train_kind_ideal_seconds:rate10m[1h])
                / sum_over_time(run:mfu_meter_train_kind_seconds:rate10m[1h])
                / (
                  sum_over_time(run:mfu_meter_train_kind_ideal_seconds:rate10m[6h] offset 1h)
                  / sum_over_time(run:mfu_meter_train_kind_seconds:rate10m[6h] offset 1h)
                ) < 0.8
              )
              and run:mfu_meter_training_ranks:count
            )
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: "The MFU of {{ $labels.run }} is {{ $value | humanizePercentage }} of what it was."
            description: >-
              Open the run's dashboard. If compute MFU has held, the time goes between steps: see where wall
              time goes. If it has fallen too, look for a straggler in the table of ranks, then for throttled
              GPUs or a slow network.

        - alert: TrainingDataStarved
          expr: |
            (
              max by (job, namespace, run) (
                rate(mfu_meter_phase_seconds_total{phase="data_wait"}[10m])
                / ignoring (phase) process:mfu_meter_train_seconds:rate10m
              ) > 0.2
            )
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.run }} waits for data {{ $value | humanizePercentage }} of its train time."
            description: >-
              Raise the DataLoader's num_workers and prefetch_factor, set pin_memory, or move the data to faster
              storage. If only one rank waits, check its host and its shards.

        # Healthy ranks have the long steps, so a straggler is found by what it does before the all-reduce. A
        # short forward is no credit: under FSDP the others wait in theirs. So does a rank whose rollouts end early,
        # and that much of its forward is excused. Inference has no such waits. The median of two ranks is halfway
        # between them, so there the delay is doubled.
        - alert: TrainingStraggler
          expr: |
            max without (instance, pod, container, endpoint) (
              (
                process:mfu_meter_between_seconds_per_step:ratio_rate10m
                - on (job, namespace, run) group_left ()
                  quantile by (job, namespace, run) (0.5, process:mfu_meter_between_seconds_per_step:ratio_rate10m)
                + (
                  process:mfu_meter_forward_seconds_per_step:ratio_rate10m
                  - on (job, namespace, run) group_left ()
                    quantile by (job, namespace, run) (0.5, process:mfu_meter_forward_seconds_per_step:ratio_rate10m)
                  + (
                    process:mfu_meter_rollout_seconds_per_step:ratio_rate10m
                    - on (job, namespace, run) group_left ()
                      quantile by (job, namespace, run) (0.5, process:mfu_meter_rollout_seconds_per_step:ratio_rate10m)
                      < 0
                    or 0 * process:mfu_meter_between_seconds_per_step:ratio_rate10m
                  ) > 0
                  or 0 * process:mfu_meter_between_seconds_per_step:ratio_rate10m
                )
              )
              * rate(mfu_meter_steps_total[10m]) / process:mfu_meter_train_seconds:rate10m
              * on (job, namespace, run) group_left () (1 + (run:mfu_meter_training_ranks:count == bool 2))
            ) * on (job, namespace, run) group_left (user, team) run:mfu_meter_labels:info > 0.1
            unless on (job, namespace, run) run:mfu_meter_trains:bool == 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: >-
              {{ $labels.run }} waits for rank {{ $labels.rank }} {{ $value | humanizePercentage }} of its train time.
            description: >-
              Find the rank's host in the dashboard's table of ranks. With a long data wait, check that host's
              disk, CPUs and shards. With a long forward, check its GPU's clocks and temperature, and drain it.

        # A wait is not progress until it ends, so long waits make a young run's goodput swing.
        - alert: TrainingGoodputLow
          expr: |
            (
              run:mfu_meter_goodput_ratio:min < 0.7
              and max by (job, namespace, run) (
                sum without (phase) (mfu_meter_run_seconds) and process:mfu_meter_live:bool
              ) > (5 * run:mfu_meter_allowed_wait_seconds:max > 3600 or 3600 + 0 * run:mfu_meter_goodput_ratio:min)
            )
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: "Only {{ $value | humanizePercentage }} of the wall time of {{ $labels.run }} made progress."
            description: >-
              Start with the longest bar after `step` in the dashboard's ledger. For lost work checkpoint more
              often, for checkpoints save asynchronously, for eval run it less often, and for downtime requeue
              automatically.

        # A process that has saved nothing yet is timed from its start. Inference has nothing to save.
        - alert: TrainingCheckpointOverdue
          expr: |
            (
              (
                time() - max by (job, namespace, run) (
                  mfu_meter_last_checkpoint_timestamp_seconds and process:mfu_meter_live:bool
                )
                or max by (job, namespace, run) (
                  sum without (phase) (mfu_meter_phase_seconds_total) and process:mfu_meter_live:bool
                )
              ) > 2 * 3600
              and run:mfu_meter_training_ranks:count
              unless run:mfu_meter_trains:bool == 0
            )
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: "A crash of {{ $labels.run }} would now lose {{ $value | humanizeDuration }} of work."
            description: >-
              Check that saving works, or save more often.

        # The second half catches errors from before the first scrape.
        - alert: MFUMeterErrors
          expr: |
            (
              count by (job, namespace, run) (
                (
                  increase(mfu_meter_errors_total[30m]) > 0
                  or mfu_meter_errors_total > 0 unless mfu_meter_errors_total offset 30m
                )
                and process:mfu_meter_live:bool
              )
            )
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          labels:
            severity: info
          annotations:
            summary: "The meter of {{ $labels.run }} has had errors on {{ $value }} of its ranks."
            description: >-
              Training goes on, but figures may be missing. The job's log has a warning from mfu_meter that
              names the cause and the fix.

        - alert: MFUMeterNoPeak
          expr: |
            (
              count by (job, namespace, run) (
                process:mfu_meter_live:bool and mfu_meter_steps_total > 0 unless mfu_meter_peak_flops_per_second
              )
            )
            * on (job, namespace, run) group_right () run:mfu_meter_labels:info
          for: 5m
          labels:
            severity: info
          annotations:
            summary: "{{ $labels.run }} has no peak, and so no MFU, on {{ $value }} of its ranks."
            description: >-
              Pass peak_flops=<FLOP/s> or peak_flops="measure", or set MFU_METER_PEAK_FLOPS. The job's log names
              the device and the precision, or says that no FLOPs could be counted.

    # A hang is the dearest failure, so these are evaluated more often.
    - name: mfu_meter_hangs
      interval: 15s
      rules:
        # The age of each process that answers. What a frozen or dead one has left on a gateway stands still.
        - record: process:mfu_meter_phase_age_seconds:max
          expr: |
            max without (phase) (mfu_meter_phase_age_seconds)
            unless max without (phase) (mfu_meter_phase_age_seconds == mfu_meter_phase_age_seconds offset 45s > 0)

        # Seconds without progress, for a run in which every rank that answers is hung.
        - record: run:mfu_meter_hung_seconds:min
          expr: |
            min by (job, namespace, run) (process:mfu_meter_phase_age_seconds:max)
            unless on (job, namespace, run) (
              process:mfu_meter_phase_age_seconds:max unless ignoring (status) mfu_meter_status{status="hung"}
            )

        # Each rank that holds such a run up, with its phase. It is one that no longer answers, or else one that does
        # not wait while others do, or else one that has started fewer collectives and is not known to wait.
        - record: rank:mfu_meter_holds_up:info
          expr: |
            group by (job, namespace, run, rank, phase) (
              label_replace(
                last_over_time(mfu_meter_last_step_timestamp_seconds[1h])
                  >= on (namespace, run) group_left () run:mfu_meter_attempt_timestamp_seconds:max
                unless on (job, namespace, run, rank) process:mfu_meter_phase_age_seconds:max,
                "phase", "silent", "", ""
              )
              or on (job, namespace, run) (
                mfu_meter_phase_age_seconds and ignoring (phase) (
                  mfu_meter_waits_for_ranks == 0 and on (job, namespace, run) mfu_meter_waits_for_ranks == 1
                  or mfu_meter_collectives_started
                    < on (job, namespace, run) group_left () max by (job, namespace, run) (mfu_meter_collectives_started)
                  unless mfu_meter_waits_for_ranks
                )
              )
            )
            and on (job, namespace, run) run:mfu_meter_hung_seconds:min

        # Where several ranks hold the run up, it names one. Where the evidence names none, it has no `rank`. It
        # goes by the seconds that the meter has counted, and so needs no `for`.
        - alert: TrainingHung
          expr: |
            (
              run:mfu_meter_hung_seconds:min
                * on (job, namespace, run) group_right () topk by (job, namespace, run) (1, rank:mfu_meter_holds_up:info)
              or on (job, namespace, run) run:mfu_meter_hung_seconds:min
            )
            * on (job, namespace, run) group_right (rank, phase) run:mfu_meter_labels:info > 45
          labels:
            severity: critical
          annotations:
            summary: >-
              {{ $labels.run }} has made no progress for {{ $value | humanizeDuration }}.
              {{- if $labels.rank }} Rank {{ $labels.rank }} holds it up, in the phase {{ $labels.phase }}.{{ end }}
            description: >-
              Run `mfu-meter report` on the run's folder, or read that rank's log, for the line at which it stands.
              A rank that is silent has been stopped or killed, or holds the GIL.
