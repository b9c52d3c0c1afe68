"""`meter.rollout()`, on a fake clock."""

import json

import pytest
import torch
from torch import nn

from mfu_meter import Meter, attach
from tests.support.language import decoder, generation_flops, ids
from tests.support.lin import FORWARD, LIN, layer, rows

pytestmark = pytest.mark.filterwarnings("ignore")


class Agent:
    """A pass takes 1/8 s, an environment's step 1/4 s, and a step of training 1 s."""

    def __init__(self, clock, way="Meter", **options):
        self.clock, self.model, self.way = clock, layer(), way
        self.model.register_forward_pre_hook(
            lambda *call: clock.sleep(1 if torch.is_grad_enabled() else 0.125)
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0)
        options = {"peak_flops": 100 * FORWARD, "memory_bandwidth": 1e7, **options}
        self.meter = (
            Meter(self.model, **options) if way == "Meter" else attach(self.model, self.optimizer, **options)
        )

    def gather(self, passes=8, rewards=0.0):
        with self.meter.rollout(), torch.no_grad():
            for _ in range(passes):
                self.model(rows())
                self.clock.sleep(0.25)
            self.clock.sleep(rewards)

    def train(self, steps=2):
        for _ in range(steps):
            with self.meter.step(batch := rows()) if self.way == "Meter" else torch.enable_grad():
                self.model(batch if self.way == "Meter" else rows()).sum().backward()
                self.optimizer.step()

    def rounds(self, count, **gathering):
        for _ in range(count):
            self.gather(**gathering)
            self.train()
        return self.meter.snapshot()


@pytest.mark.parametrize("way", ["Meter", "attach"])
def test_a_rollout_is_progress_and_no_step(clock, way):
    shot = Agent(clock, way).rounds(10)
    assert (shot.steps, shot.samples, shot.optimizer_steps, shot.flops_exact) == (20, 160, 20, True)
    kinds = {kind: (each.calls, each.seconds, each.model_flops) for kind, each in shot.by_kind.items()}
    # The first call is start-up.
    assert kinds == {
        "train": (20, 20, 20 * LIN),
        "forward": (80, 79 / 8, 80 * FORWARD),
        "rollout_wait": (10, 20, 0),
    }
    assert (shot.seconds["step"], shot.wall_seconds, shot.model_flops) == (50 - 1 / 8, 50, 140 * FORWARD)
    # A round does 14 forwards' work in 5 s. Counted steps and calls must not tilt that.
    assert (shot.mfu, shot.recent_mfu) == pytest.approx((0.028, 0.028))
    assert [each.mfu for each in shot.by_kind.values()] == pytest.approx([0.03, 0.08, 0])


def test_recent_mfu_is_of_whole_rounds_however_long(clock):
    agent = Agent(clock)
    for number in range(5):
        agent.gather(passes=80)
        for _ in range(30):
            agent.train(1)
            assert number < 3 or agent.meter.snapshot().recent_mfu == pytest.approx((80 + 90) / 6000)


def test_a_wait_for_a_server_counts_no_flops(clock):
    shot = Agent(clock).rounds(5, passes=0, rewards=6)
    assert (shot.by_kind["rollout_wait"].seconds, shot.seconds["startup"], shot.seconds["stall"]) == (
        24,
        7,
        0,
    )
    assert (shot.model_flops, shot.flops_exact) == (10 * LIN, True)


def test_a_slow_wait_for_rewards_is_no_stall_and_each_hang_is(clock):
    agent = Agent(clock)
    assert agent.rounds(5, rewards=3.75).seconds["stall"] == 0
    assert agent.rounds(1, rewards=103.75).seconds["stall"] == 100
    shot = agent.rounds(1, rewards=53.75)
    assert shot.seconds["stall"] == 150
    assert sum(each.seconds for each in shot.by_kind.values()) == shot.seconds["step"]


def test_a_hang_in_a_call_is_a_stall(clock):
    agent = Agent(clock)
    agent.rounds(3)
    with agent.meter.rollout(), torch.no_grad():
        hang = agent.model.register_forward_pre_hook(lambda *call: clock.sleep(30))
        agent.model(rows())
        hang.remove()
    assert agent.meter.snapshot().seconds["stall"] == pytest.approx(30, abs=0.01)


def test_a_resume_loses_rollouts_as_it_loses_steps(clock):
    agent = Agent(clock, run_dir="run")
    agent.rounds(2)
    state = json.loads(json.dumps(agent.meter.state_dict()))
    agent.rounds(3)
    agent.meter.close(failed=True)
    resumed = Agent(clock, run_dir="run")
    resumed.meter.load_state_dict(state)
    shot = resumed.rounds(1)
    assert (shot.seconds["lost"], shot.seconds["step"]) == (15, 15 - 2 / 8)


def test_inside_a_step_it_is_kept_out_of_the_steps_count(clock):
    agent = Agent(clock)
    for passes in (3, 9, 1, 6, 2, 8):
        with agent.meter.step(batch := rows()):
            loss = agent.model(batch).sum()
            agent.gather(passes)
            loss.backward()
    shot = agent.meter.snapshot()
    assert (shot.by_kind["train"].model_flops, shot.by_kind["forward"].model_flops) == (6 * LIN, 29 * FORWARD)
    assert (shot.by_kind["train"].seconds, shot.steps, shot.flops_exact) == (6, 6, True)


def test_phases_inside_it_and_around_it_keep_their_time(clock):
    agent = Agent(clock)
    agent.train(1)
    with agent.meter.phase("eval"):
        agent.gather()
    with agent.meter.phase("rollout"):
        agent.gather(4)
    with agent.meter.rollout():
        agent.gather(2)
        with agent.meter.phase("checkpoint"):
            clock.sleep(5)
    shot = agent.meter.snapshot()
    assert [shot.seconds[phase] for phase in ("eval", "rollout", "checkpoint", "step")] == [3, 1.5, 5, 0.75]
    assert shot.by_kind["rollout_wait"].calls == 1


def test_in_a_job_that_never_trains_each_outermost_call_is_a_step(clock):
    agent = Agent(clock)
    agent.gather(5)
    assert (agent.meter.snapshot().steps, agent.meter.snapshot().samples) == (5, 40)
    agent.train(1)
    assert (agent.meter.snapshot().steps, agent.meter.snapshot().samples) == (1, 8)


def test_generate_needs_no_model_to_be_given():
    model = decoder()
    with Meter(peak_flops=1e11) as meter:
        for _ in range(3):
            with meter.rollout():
                model.generate(ids(2, 5), max_new_tokens=9)
    shot = meter.snapshot()
    assert (
        shot.model_flops == pytest.approx(3 * sum(generation_flops(2, 5, 9)), rel=1e-3) and shot.flops_exact
    )


def test_an_agent_without_a_forward_is_followed_through_its_parts():
    agent = nn.ModuleDict({"actor": layer(), "critic": layer()})
    with Meter(agent, peak_flops=1e11) as meter, meter.rollout(), torch.no_grad():
        for _ in range(10):
            agent["actor"](rows()), agent["critic"](rows())
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (20 * FORWARD, True)


@pytest.mark.parametrize("when", ["in each wait", "last"])
@pytest.mark.parametrize("is_module", [True, False])
def test_a_model_that_the_meter_was_not_given_is_counted(clock, warnings, when, is_module):
    agent, reward = Agent(clock), layer()
    for _ in range(4):
        with agent.meter.rollout(), torch.no_grad():
            for index in range(50):
                agent.model(rows())
                if when == "in each wait" or index == 49:
                    (reward if is_module else reward.forward)(rows())
    passes = 4 * (50 + (1 if when == "last" else 50))
    assert (agent.meter.snapshot().model_flops, warnings()) == (passes * FORWARD, [])


def test_an_error_ends_it(clock):
    agent = Agent(clock)
    with pytest.raises(RuntimeError), agent.meter.rollout(), torch.no_grad():
        agent.model(torch.ones(3))
    assert not torch._C._len_torch_dispatch_stack()
    shot = agent.rounds(1)
    assert (shot.model_flops, shot.errors) == (14 * FORWARD, 0)


def test_it_decorates_and_does_nothing_when_the_meter_is_off(clock):
    for enabled, seconds in ((True, 2), (False, 0)):
        agent = Agent(clock, enabled=enabled)
        agent.train(1)
        agent.meter.rollout()(clock.sleep)(2)
        assert agent.meter.snapshot().seconds["step"] == seconds


@pytest.mark.parametrize("calls", [16, 150, 600])  # the clock has events for 128
def test_a_device_that_lags_behind_the_host_gives_calls_and_waits_their_own_time(on_card, calls):
    """The host launches each pass in 1/64 s, and the device takes 1/8 s over it."""
    (model := layer()).register_forward_pre_hook(lambda *call: on_card.launch(0.125, 1 / 64))
    with Meter(model) as meter, torch.no_grad():
        for _ in range(4):
            before = meter.snapshot().by_kind
            with meter.rollout():
                for _ in range(calls):
                    model(rows())
                torch.cuda.synchronize()
                on_card.sleep(3)
            meter.state_dict()
    took = {kind: each.seconds - before[kind].seconds for kind, each in meter.snapshot().by_kind.items()}
    assert took == pytest.approx({"forward": calls / 8, "rollout_wait": 3}, rel=0.01)


def test_a_torchscript_model_is_counted(warnings):
    policy, reward = layer(), torch.jit.script(layer())
    with Meter([policy, reward], peak_flops=1e11) as meter, meter.rollout(), torch.no_grad():
        reward(policy(torch.ones(8, 64)))
    assert (meter.snapshot().model_flops, warnings()) == (2 * FORWARD, [])
