# promtool test rules tests/grafana/rule_cases.yml
#
# A sample a minute; `0+60x30` is 0, 60, 120 and so on for 30 minutes. A process is live while its
# run_device_seconds grows and `finished` is 0. In each case only the runs under exp_alerts may fire.
rule_files: [../../grafana/prometheus/rules.yml]
evaluation_interval: 1m

tests:
  - name: MFU divides sums, and goodput is the lowest live rank's
    interval: 1m
    input_series:
      # Each does 60 FLOPs a minute: rank 0 in 60 s at a peak of 2 FLOP/s, and rank 1 in 20 s at 30. Their 16-bit
      # peaks are 2 and 12. The mean of their MFUs would be 0.3, and FLOPs over capacity 1/6.
      - {series: 'mfu_meter_finished{run="a",rank="0"}', values: 0+0x20}
      - {series: 'mfu_meter_run_device_seconds{run="a",rank="0"}', values: 0+60x20}
      - {series: 'mfu_meter_steps_total{run="a",rank="0"}', values: 1+60x20}
      - {series: 'mfu_meter_timed_flops_total{run="a",rank="0"}', values: 0+60x20}
      - {series: 'mfu_meter_timed_capacity_flops_total{run="a",rank="0"}', values: 0+120x20}
      - {series: 'mfu_meter_timed_bf16_capacity_flops_total{run="a",rank="0"}', values: 0+120x20}
      - {series: 'mfu_meter_timed_ideal_seconds_total{run="a",rank="0"}', values: 0+30x20}
      - {series: 'mfu_meter_timed_bf16_ideal_seconds_total{run="a",rank="0"}', values: 0+30x20}
      - {series: 'mfu_meter_timed_seconds_total{run="a",rank="0"}', values: 0+60x20}
      - {series: 'mfu_meter_goodput_ratio{run="a",rank="0"}', values: 0.9+0x20}
      - {series: 'mfu_meter_finished{run="a",rank="1"}', values: 0+0x20}
      - {series: 'mfu_meter_run_device_seconds{run="a",rank="1"}', values: 0+60x20}
      - {series: 'mfu_meter_steps_total{run="a",rank="1"}', values: 1+60x20}
      - {series: 'mfu_meter_timed_flops_total{run="a",rank="1"}', values: 0+60x20}
      - {series: 'mfu_meter_timed_capacity_flops_total{run="a",rank="1"}', values: 0+600x20}
      - {series: 'mfu_meter_timed_bf16_capacity_flops_total{run="a",rank="1"}', values: 0+240x20}
      - {series: 'mfu_meter_timed_ideal_seconds_total{run="a",rank="1"}', values: 0+2x20}
      - {series: 'mfu_meter_timed_bf16_ideal_seconds_total{run="a",rank="1"}', values: 0+5x20}
      - {series: 'mfu_meter_timed_seconds_total{run="a",rank="1"}', values: 0+20x20}
      - {series: 'mfu_meter_goodput_ratio{run="a",rank="1"}', values: 0.75+0x20}
      # Left on a gateway by an earlier, larger attempt.
      - {series: 'mfu_meter_finished{run="a",rank="2"}', values: 0+0x20}
      - {series: 'mfu_meter_run_device_seconds{run="a",rank="2"}', values: 600+0x20}
      - {series: 'mfu_meter_steps_total{run="a",rank="2"}', values: 9+0x20}
      - {series: 'mfu_meter_goodput_ratio{run="a",rank="2"}', values: 0.1+0x20}
    promql_expr_test:
      - expr: round(100 * run:mfu_meter_mfu:ratio_rate10m) # promtool compares to the last bit
        eval_time: 20m
        exp_samples:
          - {labels: '{run="a"}', value: 40} # (30 + 2) / (60 + 20)
      - expr: round(10000 * run:mfu_meter_bf16_mfu:ratio_rate10m)
        eval_time: 20m
        exp_samples:
          - {labels: '{run="a"}', value: 4375} # (30 + 5) / (60 + 20)
      - expr: run:mfu_meter_goodput_ratio:min
        eval_time: 20m
        exp_samples: [{labels: 'run:mfu_meter_goodput_ratio:min{run="a"}', value: 0.75}]
      - expr: run:mfu_meter_training_ranks:count
        eval_time: 20m
        exp_samples: [{labels: 'run:mfu_meter_training_ranks:count{run="a"}', value: 2}]

  - name: a stall
    interval: 1m
    input_series:
      # Its 1 s steps stop at minute 10.
      - {series: 'mfu_meter_finished{run="hung",rank="0"}', values: 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="hung",rank="0"}', values: 0+60x80}
      - {series: 'mfu_meter_steps_total{run="hung",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_last_step_timestamp_seconds{run="hung",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_step_duration_seconds_sum{run="hung",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_step_duration_seconds_count{run="hung",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_phase_seconds_total{run="hung",rank="0",phase="step"}', values: 0+60x10 600+0x69}
      # Rounding makes a counter creep.
      - {series: 'mfu_meter_phase_seconds_total{run="hung",rank="0",phase="other"}', values: 0+1e-13x80}
      # So do these, but an eval is under way.
      - {series: 'mfu_meter_finished{run="evaluating",rank="0"}', values: 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="evaluating",rank="0"}', values: 0+60x80}
      - {series: 'mfu_meter_steps_total{run="evaluating",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_last_step_timestamp_seconds{run="evaluating",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_step_duration_seconds_sum{run="evaluating",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_step_duration_seconds_count{run="evaluating",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_phase_seconds_total{run="evaluating",rank="0",phase="step"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_phase_seconds_total{run="evaluating",rank="0",phase="eval"}', values: 0+0x10 60+60x69}
      # This one has finished, and stays on a gateway.
      - {series: 'mfu_meter_finished{run="finished",rank="0"}', values: 0+0x9 1+0x70}
      - {series: 'mfu_meter_run_device_seconds{run="finished",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_steps_total{run="finished",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_last_step_timestamp_seconds{run="finished",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_step_duration_seconds_sum{run="finished",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_step_duration_seconds_count{run="finished",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_phase_seconds_total{run="finished",rank="0",phase="step"}', values: 0+60x10 600+0x69}
      # A server that has had no request since minute 10.
      - {series: 'mfu_meter_finished{run="idle",rank="0"}', values: 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="idle",rank="0"}', values: 0+60x80}
      - {series: 'mfu_meter_last_step_timestamp_seconds{run="idle",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_step_duration_seconds_sum{run="idle",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_step_duration_seconds_count{run="idle",rank="0"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_phase_seconds_total{run="idle",rank="0",phase="step"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_kind_seconds_total{run="idle",rank="0",kind="decode"}', values: 0+60x10 600+0x69}
      - {series: 'mfu_meter_phase_age_seconds{run="idle",rank="0",phase="other"}', values: 0+0x80}
      # A step takes 20 minutes here, so 80 minutes are not yet five of them.
      - {series: 'mfu_meter_finished{run="slow",rank="0"}', values: 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="slow",rank="0"}', values: 0+60x80}
      - {series: 'mfu_meter_steps_total{run="slow",rank="0"}', values: 1+0x80}
      - {series: 'mfu_meter_last_step_timestamp_seconds{run="slow",rank="0"}', values: 0+0x80}
      - {series: 'mfu_meter_step_duration_seconds_sum{run="slow",rank="0"}', values: 1200+0x80}
      - {series: 'mfu_meter_step_duration_seconds_count{run="slow",rank="0"}', values: 1+0x80}
      - {series: 'mfu_meter_phase_seconds_total{run="slow",rank="0",phase="step"}', values: 0+0x80}
    alert_rule_test:
      - {alertname: TrainingStalled, eval_time: 18m, exp_alerts: []}
      - alertname: TrainingStalled
        eval_time: 25m
        exp_alerts:
          - exp_labels: {run: hung, severity: critical}
            exp_annotations:
              summary: hung is alive, but its last step was 15m 0s ago.
              description: &TrainingStalled >-
                Run `py-spy dump --pid PID` on a few ranks to see where they wait, and look for a rank that
                has died or an NCCL timeout in the logs. Then restart from the last checkpoint.
      - alertname: TrainingStalled
        eval_time: 80m
        exp_alerts:
          - exp_labels: {run: hung, severity: critical}
            exp_annotations:
              summary: hung is alive, but its last step was 1h 10m 0s ago.
              description: *TrainingStalled
          - exp_labels: {run: evaluating, severity: critical}
            exp_annotations:
              summary: evaluating is alive, but its last step was 1h 10m 0s ago.
              description: *TrainingStalled

  - name: a hang from minute 5
    interval: 15s
    input_series:
      - {series: 'mfu_meter_finished{run="a",rank="0"}', values: 0+0x40}
      - {series: 'mfu_meter_status{run="a",rank="0",status="hung"}', values: _x22 1+0x18}
      - {series: 'mfu_meter_phase_age_seconds{run="a",rank="0",phase="step"}', values: 0+0x20 15+15x19}
      - {series: 'mfu_meter_collectives_started{run="a",rank="0"}', values: 0+1x20 21+0x19}
      - {series: 'mfu_meter_status{run="a",rank="1",status="hung"}', values: _x22 1+0x18}
      - {series: 'mfu_meter_phase_age_seconds{run="a",rank="1",phase="data_wait"}', values: 0+0x20 15+15x19}
      - {series: 'mfu_meter_collectives_started{run="a",rank="1"}', values: 0+1x20 20+0x19}
    alert_rule_test:
      - {alertname: TrainingHung, eval_time: 5m15s, exp_alerts: []}
      - alertname: TrainingHung
        eval_time: 6m
        exp_alerts:
          - exp_labels: {run: a, rank: "1", phase: data_wait, severity: critical}
            exp_annotations:
              summary: a has made no progress for 1m 0s. Rank 1 holds it up, in the phase data_wait.
              description: >-
                Run `mfu-meter report` on the run's folder, or read that rank's log, for the line at which it
                stands. A rank that is silent has been stopped or killed, or holds the GIL.

  - name: a start that never ends
    interval: 1m
    input_series:
      - {series: 'mfu_meter_finished{run="stuck",rank="0"}', values: 0+0x70}
      - {series: 'mfu_meter_run_device_seconds{run="stuck",rank="0"}', values: 0+60x70}
      - {series: 'mfu_meter_steps_total{run="stuck",rank="0"}', values: 0+0x70}
      - {series: 'mfu_meter_phase_seconds_total{run="stuck",rank="0",phase="startup"}', values: 0+60x70}
      # This start was as long, but has ended.
      - {series: 'mfu_meter_finished{run="started",rank="0"}', values: 0+0x70}
      - {series: 'mfu_meter_run_device_seconds{run="started",rank="0"}', values: 0+60x70}
      - {series: 'mfu_meter_steps_total{run="started",rank="0"}', values: 0+0x62 1+1x7}
      - {series: 'mfu_meter_phase_seconds_total{run="started",rank="0",phase="startup"}', values: 0+60x63 3780+0x6}
    alert_rule_test:
      - {alertname: TrainingNeverStarted, eval_time: 59m, exp_alerts: []}
      - alertname: TrainingNeverStarted
        eval_time: 70m
        exp_alerts:
          - exp_labels: {run: stuck, severity: critical}
            exp_annotations:
              summary: stuck has been starting for 1h 10m 0s without a step.
              description: >-
                Check that all ranks have joined the process group, and that the data and the checkpoint can
                be read. `py-spy dump --pid PID` shows where a rank waits.

  - name: a run that vanishes
    interval: 1m
    input_series:
      # These four end at minute 10. What was scraped goes, and what was pushed stands still.
      - {series: 'mfu_meter_finished{run="killed",rank="0"}', values: 0+0x9 0 stale}
      - {series: 'mfu_meter_run_device_seconds{run="killed",rank="0"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_steps_total{run="killed",rank="0"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_last_step_timestamp_seconds{run="killed",rank="0"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_phase_seconds_total{run="killed",rank="0",phase="step"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_finished{run="frozen",rank="0"}', values: 0+0x9 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="frozen",rank="0"}', values: 0+60x10 600+0x79}
      - {series: 'mfu_meter_steps_total{run="frozen",rank="0"}', values: 0+60x10 600+0x79}
      - {series: 'mfu_meter_last_step_timestamp_seconds{run="frozen",rank="0"}', values: 0+60x10 600+0x79}
      - {series: 'mfu_meter_phase_seconds_total{run="frozen",rank="0",phase="step"}', values: 0+60x10 600+0x79}
      - {series: 'mfu_meter_finished{run="finished",rank="0"}', values: 0+0x9 1 stale}
      - {series: 'mfu_meter_run_device_seconds{run="finished",rank="0"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_steps_total{run="finished",rank="0"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_last_step_timestamp_seconds{run="finished",rank="0"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_phase_seconds_total{run="finished",rank="0",phase="step"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_finished{run="finished-pushed",rank="0"}', values: 0+0x9 1+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="finished-pushed",rank="0"}', values: 0+60x10 600+0x79}
      - {series: 'mfu_meter_steps_total{run="finished-pushed",rank="0"}', values: 0+60x10 600+0x79}
      - {series: 'mfu_meter_last_step_timestamp_seconds{run="finished-pushed",rank="0"}', values: 0+60x10 600+0x79}
      - {series: 'mfu_meter_phase_seconds_total{run="finished-pushed",rank="0",phase="step"}', values: 0+60x10 600+0x79}
      # A provisional name, which never has a step.
      - {series: 'mfu_meter_finished{run="provisional",rank="0"}', values: 0+0x3 stale}
      - {series: 'mfu_meter_run_device_seconds{run="provisional",rank="0"}', values: 0+60x3 stale}
      - {series: 'mfu_meter_steps_total{run="provisional",rank="0"}', values: 0+0x3 stale}
      # It comes back on another host at minute 12.
      - {series: 'mfu_meter_finished{run="moved",rank="0",instance="old"}', values: 0+0x9 0 stale}
      - {series: 'mfu_meter_run_device_seconds{run="moved",rank="0",instance="old"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_steps_total{run="moved",rank="0",instance="old"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_last_step_timestamp_seconds{run="moved",rank="0",instance="old"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_phase_seconds_total{run="moved",rank="0",phase="step",instance="old"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_finished{run="moved",rank="0",instance="new"}', values: _x12 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="moved",rank="0",instance="new"}', values: _x12 0+60x80}
      - {series: 'mfu_meter_steps_total{run="moved",rank="0",instance="new"}', values: _x12 0+0x80}
    alert_rule_test:
      - {alertname: TrainingVanished, eval_time: 15m, exp_alerts: []}
      - alertname: TrainingVanished
        eval_time: 20m
        exp_alerts:
          - exp_labels: {run: killed, severity: critical}
            exp_annotations:
              summary: killed stopped reporting without finishing.
              description: &TrainingVanished >-
                Look for a crash, a preemption or an out-of-memory kill in the job's log and its scheduler,
                and resume it. If it is still training, check that its metrics can reach Prometheus.
          - exp_labels: {run: frozen, severity: critical}
            exp_annotations:
              summary: frozen stopped reporting without finishing.
              description: *TrainingVanished
      - {alertname: TrainingVanished, eval_time: 75m, exp_alerts: []}

  - name: a run that is scraped once a minute, and stops at minute 10
    interval: 1m
    input_series:
      - {series: 'mfu_meter_finished{run="unseen",rank="0"}', values: 0+0x10 stale}
      - {series: 'mfu_meter_run_device_seconds{run="unseen",rank="0"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_steps_total{run="unseen",rank="0"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_exit_wait_seconds{run="unseen",rank="0"}', values: 20+0x10 stale}
    alert_rule_test:
      - {alertname: TrainingVanished, eval_time: 25m, exp_alerts: []}
      - {alertname: TrainingEndUnknown, eval_time: 15m, exp_alerts: []}
      - alertname: TrainingEndUnknown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {run: unseen, severity: info}
            exp_annotations:
              summary: unseen has ended, for an unknown reason.
              description: >-
                Python hid its exit status, or it was scraped too rarely to tell a finish from a crash, so look in
                the job's log. End the script with sys.exit, and scrape every 30 s or faster, or push.
      - {alertname: TrainingEndUnknown, eval_time: 75m, exp_alerts: []}

  - name: a crash loop
    interval: 1m
    input_series:
      # Each attempt lives for three minutes.
      - {series: 'mfu_meter_finished{run="looping",rank="0"}', values: 0+0x12}
      - {series: 'mfu_meter_run_device_seconds{run="looping",rank="0"}', values: 0+60x12}
      - {series: 'mfu_meter_steps_total{run="looping",rank="0"}', values: 1 2 3 1 2 3 1 2 3 1 2 3 1}
    alert_rule_test:
      - {alertname: TrainingCrashLooping, eval_time: 8m, exp_alerts: []}
      - alertname: TrainingCrashLooping
        eval_time: 9m
        exp_alerts:
          - exp_labels: {run: looping, severity: critical}
            exp_annotations:
              summary: looping has crashed 3 times within an hour.
              description: >-
                It is restarted, and dies again. Look in the log of one attempt for the cause, such as a
                checkpoint that cannot be loaded, a bad host or too little memory.

  - name: a run that is stopped at minute 10
    interval: 1m
    input_series:
      - {series: 'mfu_meter_finished{run="preempted",rank="0"}', values: 0+0x10 stale}
      - {series: 'mfu_meter_run_device_seconds{run="preempted",rank="0"}', values: 0+60x10 stale}
      - {series: 'mfu_meter_start_timestamp_seconds{run="preempted",rank="0"}', values: 0+0x10 stale}
      - {series: 'mfu_meter_end_timestamp_seconds{run="preempted",rank="0",status="stopped"}', values: _x10 600 stale}
    alert_rule_test:
      - {alertname: TrainingVanished, eval_time: 25m, exp_alerts: []}
      - {alertname: TrainingNotResumed, eval_time: 39m, exp_alerts: []}
      - alertname: TrainingNotResumed
        eval_time: 45m
        exp_alerts:
          - exp_labels: {run: preempted, severity: warning}
            exp_annotations:
              summary: preempted was stopped short of its end, and has not been resumed.
              description: >-
                It closed in good order, as after a preemption or at a time limit. Check that it is queued again.

  - name: a fall in MFU
    interval: 1m
    input_series:
      # From minute 40, 40% becomes 20%.
      - {series: 'mfu_meter_finished{run="fallen",rank="0"}', values: 0+0x90}
      - {series: 'mfu_meter_run_device_seconds{run="fallen",rank="0"}', values: 0+60x90}
      - {series: 'mfu_meter_steps_total{run="fallen",rank="0"}', values: 1+60x90}
      - {series: 'mfu_meter_timed_ideal_seconds_total{run="fallen",rank="0"}', values: 0+24x40 972+12x49}
      - {series: 'mfu_meter_timed_seconds_total{run="fallen",rank="0"}', values: 0+60x90}
      # The same, for five minutes only.
      - {series: 'mfu_meter_finished{run="dipped",rank="0"}', values: 0+0x90}
      - {series: 'mfu_meter_run_device_seconds{run="dipped",rank="0"}', values: 0+60x90}
      - {series: 'mfu_meter_steps_total{run="dipped",rank="0"}', values: 1+60x90}
      - {series: 'mfu_meter_timed_ideal_seconds_total{run="dipped",rank="0"}', values: 0+24x40 972+12x4 1044+24x44}
      - {series: 'mfu_meter_timed_seconds_total{run="dipped",rank="0"}', values: 0+60x90}
      # Low, but it always was.
      - {series: 'mfu_meter_finished{run="low",rank="0"}', values: 0+0x90}
      - {series: 'mfu_meter_run_device_seconds{run="low",rank="0"}', values: 0+60x90}
      - {series: 'mfu_meter_steps_total{run="low",rank="0"}', values: 1+60x90}
      - {series: 'mfu_meter_timed_ideal_seconds_total{run="low",rank="0"}', values: 0+3x90}
      - {series: 'mfu_meter_timed_seconds_total{run="low",rank="0"}', values: 0+60x90}
    alert_rule_test:
      - {alertname: TrainingMFUFallen, eval_time: 55m, exp_alerts: []}
      # The past is the 10-minute rates of minutes 1 to 47. The first nine span 1 to 9 minutes, so they weigh 4.5
      # together, and the last seven are 38% down to 26%: (35.5 x 40 + 224) / 42.5 = 38.68, and 20 / 38.68 = 51.7%.
      - alertname: TrainingMFUFallen
        eval_time: 62m
        exp_alerts:
          - exp_labels: {run: fallen, severity: warning}
            exp_annotations:
              summary: The MFU of fallen is 51.7% of what it was.
              description: >-
                Open the run's dashboard. If compute MFU has held, the time goes between steps: see where wall
                time goes. If it has fallen too, look for a straggler in the table of ranks, then for
                throttled GPUs or a slow network.

  - name: data starvation
    interval: 1m
    input_series:
      # One rank of two waits 18 s in each minute, which is 15% on average.
      - {series: 'mfu_meter_finished{run="starved",rank="0"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="starved",rank="0"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="starved",rank="0"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="starved",rank="0",phase="data_wait"}', values: 0+0x30}
      - {series: 'mfu_meter_phase_seconds_total{run="starved",rank="0",phase="step"}', values: 0+60x30}
      - {series: 'mfu_meter_finished{run="starved",rank="1"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="starved",rank="1"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="starved",rank="1"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="starved",rank="1",phase="data_wait"}', values: 0+18x30}
      - {series: 'mfu_meter_phase_seconds_total{run="starved",rank="1",phase="step"}', values: 0+42x30}
      - {series: 'mfu_meter_finished{run="fed",rank="0"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="fed",rank="0"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="fed",rank="0"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="fed",rank="0",phase="data_wait"}', values: 0+6x30}
      - {series: 'mfu_meter_phase_seconds_total{run="fed",rank="0",phase="step"}', values: 0+54x30}
    alert_rule_test:
      - {alertname: TrainingDataStarved, eval_time: 10m, exp_alerts: []}
      - alertname: TrainingDataStarved
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: starved, severity: warning}
            exp_annotations:
              summary: starved waits for data 30% of its train time.
              description: >-
                Raise the DataLoader's num_workers and prefetch_factor, set pin_memory, or move the data to
                faster storage. If only one rank waits, check its host and its shards.

  - name: a straggler
    interval: 1m
    input_series:
      # Steps come once a second, and ten a minute are split. Rank 1's forward takes 0.5 s and the others' 0.2 s.
      - {series: 'mfu_meter_finished{run="slow-gpu",rank="0"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="slow-gpu",rank="0"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="slow-gpu",rank="0"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="slow-gpu",rank="0",phase="data_wait"}', values: 0+0x30}
      - {series: 'mfu_meter_phase_seconds_total{run="slow-gpu",rank="0",phase="step"}', values: 0+60x30}
      - {series: 'mfu_meter_split_steps_total{run="slow-gpu",rank="0"}', values: 0+10x30}
      - {series: 'mfu_meter_step_part_seconds_total{run="slow-gpu",rank="0",part="forward"}', values: 0+2x30}
      - {series: 'mfu_meter_finished{run="slow-gpu",rank="1"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="slow-gpu",rank="1"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="slow-gpu",rank="1"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="slow-gpu",rank="1",phase="data_wait"}', values: 0+0x30}
      - {series: 'mfu_meter_phase_seconds_total{run="slow-gpu",rank="1",phase="step"}', values: 0+60x30}
      - {series: 'mfu_meter_split_steps_total{run="slow-gpu",rank="1"}', values: 0+10x30}
      - {series: 'mfu_meter_step_part_seconds_total{run="slow-gpu",rank="1",part="forward"}', values: 0+5x30}
      - {series: 'mfu_meter_finished{run="slow-gpu",rank="2"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="slow-gpu",rank="2"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="slow-gpu",rank="2"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="slow-gpu",rank="2",phase="data_wait"}', values: 0+0x30}
      - {series: 'mfu_meter_phase_seconds_total{run="slow-gpu",rank="2",phase="step"}', values: 0+60x30}
      - {series: 'mfu_meter_split_steps_total{run="slow-gpu",rank="2"}', values: 0+10x30}
      - {series: 'mfu_meter_step_part_seconds_total{run="slow-gpu",rank="2",part="forward"}', values: 0+2x30}
      # Rank 1 waits 0.4 s for data, and rank 0 waits for it in forward. That is the whole delay.
      - {series: 'mfu_meter_finished{run="fsdp",rank="0"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="fsdp",rank="0"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="fsdp",rank="0"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="fsdp",rank="0",phase="data_wait"}', values: 0+0x30}
      - {series: 'mfu_meter_phase_seconds_total{run="fsdp",rank="0",phase="step"}', values: 0+60x30}
      - {series: 'mfu_meter_split_steps_total{run="fsdp",rank="0"}', values: 0+10x30}
      - {series: 'mfu_meter_step_part_seconds_total{run="fsdp",rank="0",part="forward"}', values: 0+6x30}
      - {series: 'mfu_meter_finished{run="fsdp",rank="1"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="fsdp",rank="1"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="fsdp",rank="1"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="fsdp",rank="1",phase="data_wait"}', values: 0+24x30}
      - {series: 'mfu_meter_phase_seconds_total{run="fsdp",rank="1",phase="step"}', values: 0+36x30}
      - {series: 'mfu_meter_split_steps_total{run="fsdp",rank="1"}', values: 0+10x30}
      - {series: 'mfu_meter_step_part_seconds_total{run="fsdp",rank="1",part="forward"}', values: 0+2x30}
      # Rank 0's rollouts take 0.1 s and rank 1's 0.5 s, so rank 0 waits 0.4 s in forward. It is not to blame.
      - {series: 'mfu_meter_finished{run="rl",rank="0"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="rl",rank="0"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="rl",rank="0"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="rl",rank="0",phase="data_wait"}', values: 0+0x30}
      - {series: 'mfu_meter_phase_seconds_total{run="rl",rank="0",phase="step"}', values: 0+60x30}
      - {series: 'mfu_meter_kind_seconds_total{run="rl",rank="0",kind="decode"}', values: 0+6x30}
      - {series: 'mfu_meter_kind_seconds_total{run="rl",rank="0",kind="train"}', values: 0+54x30}
      - {series: 'mfu_meter_split_steps_total{run="rl",rank="0"}', values: 0+10x30}
      - {series: 'mfu_meter_step_part_seconds_total{run="rl",rank="0",part="forward"}', values: 0+6x30}
      - {series: 'mfu_meter_finished{run="rl",rank="1"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="rl",rank="1"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="rl",rank="1"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="rl",rank="1",phase="data_wait"}', values: 0+0x30}
      - {series: 'mfu_meter_phase_seconds_total{run="rl",rank="1",phase="step"}', values: 0+60x30}
      - {series: 'mfu_meter_kind_seconds_total{run="rl",rank="1",kind="decode"}', values: 0+30x30}
      - {series: 'mfu_meter_kind_seconds_total{run="rl",rank="1",kind="train"}', values: 0+30x30}
      - {series: 'mfu_meter_split_steps_total{run="rl",rank="1"}', values: 0+10x30}
      - {series: 'mfu_meter_step_part_seconds_total{run="rl",rank="1",part="forward"}', values: 0+2x30}
      # Both wait as long, so neither is a straggler.
      - {series: 'mfu_meter_finished{run="even",rank="0"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="even",rank="0"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="even",rank="0"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="even",rank="0",phase="data_wait"}', values: 0+24x30}
      - {series: 'mfu_meter_phase_seconds_total{run="even",rank="0",phase="step"}', values: 0+36x30}
      - {series: 'mfu_meter_split_steps_total{run="even",rank="0"}', values: 0+10x30}
      - {series: 'mfu_meter_step_part_seconds_total{run="even",rank="0",part="forward"}', values: 0+2x30}
      - {series: 'mfu_meter_finished{run="even",rank="1"}', values: 0+0x30}
      - {series: 'mfu_meter_run_device_seconds{run="even",rank="1"}', values: 0+60x30}
      - {series: 'mfu_meter_steps_total{run="even",rank="1"}', values: 1+60x30}
      - {series: 'mfu_meter_phase_seconds_total{run="even",rank="1",phase="data_wait"}', values: 0+24x30}
      - {series: 'mfu_meter_phase_seconds_total{run="even",rank="1",phase="step"}', values: 0+36x30}
      - {series: 'mfu_meter_split_steps_total{run="even",rank="1"}', values: 0+10x30}
      - {series: 'mfu_meter_step_part_seconds_total{run="even",rank="1",part="forward"}', values: 0+2x30}
    alert_rule_test:
      - {alertname: TrainingStraggler, eval_time: 10m, exp_alerts: []}
      - alertname: TrainingStraggler
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: slow-gpu, rank: "1", severity: warning}
            exp_annotations:
              summary: slow-gpu waits for rank 1 30% of its train time.
              description: &TrainingStraggler >-
                Find the rank's host in the dashboard's table of ranks. With a long data wait, check that
                host's disk, CPUs and shards. With a long forward, check its GPU's clocks and temperature, and
                drain it.
          - exp_labels: {run: fsdp, rank: "1", severity: warning}
            exp_annotations:
              summary: fsdp waits for rank 1 40% of its train time.
              description: *TrainingStraggler

  - name: low goodput
    interval: 1m
    input_series:
      - {series: 'mfu_meter_finished{run="wasteful",rank="0"}', values: 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="wasteful",rank="0"}', values: 0+60x80}
      - {series: 'mfu_meter_steps_total{run="wasteful",rank="0"}', values: 1+60x80}
      - {series: 'mfu_meter_goodput_ratio{run="wasteful",rank="0"}', values: 0.5+0x80}
      - {series: 'mfu_meter_run_seconds{run="wasteful",rank="0",phase="step"}', values: 0+60x80}
      - {series: 'mfu_meter_finished{run="thrifty",rank="0"}', values: 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="thrifty",rank="0"}', values: 0+60x80}
      - {series: 'mfu_meter_steps_total{run="thrifty",rank="0"}', values: 1+60x80}
      - {series: 'mfu_meter_goodput_ratio{run="thrifty",rank="0"}', values: 0.9+0x80}
      - {series: 'mfu_meter_run_seconds{run="thrifty",rank="0",phase="step"}', values: 0+60x80}
    alert_rule_test:
      # A young run is mostly startup.
      - {alertname: TrainingGoodputLow, eval_time: 60m, exp_alerts: []}
      - alertname: TrainingGoodputLow
        eval_time: 80m
        exp_alerts:
          - exp_labels: {run: wasteful, severity: warning}
            exp_annotations:
              summary: Only 50% of the wall time of wasteful made progress.
              description: >-
                Start with the longest bar after `step` in the dashboard's ledger. For lost work checkpoint
                more often, for checkpoints save asynchronously, for eval run it less often, and for downtime
                requeue automatically.

  - name: an overdue checkpoint
    interval: 1m
    input_series:
      - {series: 'mfu_meter_finished{run="stopped-saving",rank="0"}', values: 0+0x140}
      - {series: 'mfu_meter_run_device_seconds{run="stopped-saving",rank="0"}', values: 0+60x140}
      - {series: 'mfu_meter_steps_total{run="stopped-saving",rank="0"}', values: 1+60x140}
      - {series: 'mfu_meter_phase_seconds_total{run="stopped-saving",rank="0",phase="step"}', values: 0+60x140}
      - {series: 'mfu_meter_last_checkpoint_timestamp_seconds{run="stopped-saving",rank="0"}', values: _x5 300+0x135}
      - {series: 'mfu_meter_finished{run="never-saved",rank="0"}', values: 0+0x140}
      - {series: 'mfu_meter_run_device_seconds{run="never-saved",rank="0"}', values: 0+60x140}
      - {series: 'mfu_meter_steps_total{run="never-saved",rank="0"}', values: 1+60x140}
      - {series: 'mfu_meter_phase_seconds_total{run="never-saved",rank="0",phase="step"}', values: 0+60x140}
      - {series: 'mfu_meter_finished{run="saving",rank="0"}', values: 0+0x140}
      - {series: 'mfu_meter_run_device_seconds{run="saving",rank="0"}', values: 0+60x140}
      - {series: 'mfu_meter_steps_total{run="saving",rank="0"}', values: 1+60x140}
      - {series: 'mfu_meter_phase_seconds_total{run="saving",rank="0",phase="step"}', values: 0+60x140}
      - {series: 'mfu_meter_last_checkpoint_timestamp_seconds{run="saving",rank="0"}', values: _x5 300+0x64 4200+0x70}
      # Only rank 0 saves.
      - {series: 'mfu_meter_finished{run="saving",rank="1"}', values: 0+0x140}
      - {series: 'mfu_meter_run_device_seconds{run="saving",rank="1"}', values: 0+60x140}
      - {series: 'mfu_meter_steps_total{run="saving",rank="1"}', values: 1+60x140}
      - {series: 'mfu_meter_phase_seconds_total{run="saving",rank="1",phase="step"}', values: 0+60x140}
    alert_rule_test:
      - {alertname: TrainingCheckpointOverdue, eval_time: 119m, exp_alerts: []}
      - alertname: TrainingCheckpointOverdue
        eval_time: 140m
        exp_alerts:
          - exp_labels: {run: stopped-saving, severity: warning}
            exp_annotations:
              summary: A crash of stopped-saving would now lose 2h 15m 0s of work.
              description: &TrainingCheckpointOverdue Check that saving works, or save more often.
          - exp_labels: {run: never-saved, severity: warning}
            exp_annotations:
              summary: A crash of never-saved would now lose 2h 20m 0s of work.
              description: *TrainingCheckpointOverdue

  - name: errors in the meter
    interval: 1m
    input_series:
      - {series: 'mfu_meter_finished{run="from-the-start",rank="0"}', values: 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="from-the-start",rank="0"}', values: 0+60x80}
      - {series: 'mfu_meter_steps_total{run="from-the-start",rank="0"}', values: 1+60x80}
      - {series: 'mfu_meter_errors_total{run="from-the-start",rank="0"}', values: 1+0x80}
      - {series: 'mfu_meter_finished{run="later",rank="0"}', values: 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="later",rank="0"}', values: 0+60x80}
      - {series: 'mfu_meter_steps_total{run="later",rank="0"}', values: 1+60x80}
      - {series: 'mfu_meter_errors_total{run="later",rank="0"}', values: 0+0x39 2+0x40}
      - {series: 'mfu_meter_finished{run="clean",rank="0"}', values: 0+0x80}
      - {series: 'mfu_meter_run_device_seconds{run="clean",rank="0"}', values: 0+60x80}
      - {series: 'mfu_meter_steps_total{run="clean",rank="0"}', values: 1+60x80}
      - {series: 'mfu_meter_errors_total{run="clean",rank="0"}', values: 0+0x80}
    alert_rule_test:
      - alertname: MFUMeterErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {run: from-the-start, severity: info}
            exp_annotations:
              summary: The meter of from-the-start has had errors on 1 of its ranks.
              description: &MFUMeterErrors >-
                Training goes on, but figures may be missing. The job's log has a warning from mfu_meter that
                names the cause and the fix.
      - alertname: MFUMeterErrors
        eval_time: 45m
        exp_alerts:
          - exp_labels: {run: later, severity: info}
            exp_annotations:
              summary: The meter of later has had errors on 1 of its ranks.
              description: *MFUMeterErrors
      - {alertname: MFUMeterErrors, eval_time: 80m, exp_alerts: []}

  - name: no peak
    interval: 1m
    input_series:
      - {series: 'mfu_meter_finished{run="unknown-card",rank="0"}', values: 0+0x10}
      - {series: 'mfu_meter_run_device_seconds{run="unknown-card",rank="0"}', values: 0+60x10}
      - {series: 'mfu_meter_steps_total{run="unknown-card",rank="0"}', values: 1+60x10}
      - {series: 'mfu_meter_finished{run="known-card",rank="0"}', values: 0+0x10}
      - {series: 'mfu_meter_run_device_seconds{run="known-card",rank="0"}', values: 0+60x10}
      - {series: 'mfu_meter_steps_total{run="known-card",rank="0"}', values: 1+60x10}
      - {series: 'mfu_meter_peak_flops_per_second{run="known-card",rank="0"}', values: 1e15+0x10}
      # A peak is not known before the first step.
      - {series: 'mfu_meter_finished{run="starting",rank="0"}', values: 0+0x10}
      - {series: 'mfu_meter_run_device_seconds{run="starting",rank="0"}', values: 0+60x10}
      - {series: 'mfu_meter_steps_total{run="starting",rank="0"}', values: 0+0x10}
    alert_rule_test:
      - {alertname: MFUMeterNoPeak, eval_time: 3m, exp_alerts: []}
      - alertname: MFUMeterNoPeak
        eval_time: 10m
        exp_alerts:
          - exp_labels: {run: unknown-card, severity: info}
            exp_annotations:
              summary: unknown-card has no peak, and so no MFU, on 1 of its ranks.
              description: >-
                Pass peak_flops=<FLOP/s> or peak_flops="measure", or set MFU_METER_PEAK_FLOPS. The job's log
                names the device and the precision, or says that no FLOPs could be counted.
