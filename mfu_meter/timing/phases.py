"""The names that time is booked under, and the finer marks that the timeline turns into them."""

STARTUP = "startup"
COMPILE = "compile"
STEP = "step"
DATA_WAIT = "data_wait"
EVAL = "eval"
CHECKPOINT = "checkpoint"
STALL = "stall"
OTHER = "other"
SHUTDOWN = "shutdown"
LOST = "lost"
DOWNTIME = "downtime"

OF_A_PROCESS = (STARTUP, COMPILE, STEP, DATA_WAIT, EVAL, CHECKPOINT, STALL, OTHER, SHUTDOWN)
OF_A_RUN = (*OF_A_PROCESS, LOST, DOWNTIME)
OVERFLOW = "other_phases"  # users' names, once there are too many

# The parts that a step's time is split into.
FORWARD_PART = "forward"
BACKWARD_PART = "backward"
OPTIMIZER_PART = "optimizer"
STEP_PARTS = (FORWARD_PART, BACKWARD_PART, OPTIMIZER_PART)

# The marks inside a step. What follows a backward pass is known only by how it ends: in an update it was the
# optimizer's, and in another backward pass it was forward.
FORWARD = "step/forward"
BACKWARD = "step/backward"
AFTER_BACKWARD = "step/after backward"
AFTER_UPDATE = "step/after update"
BUBBLE = "step/bubble"  # a pipeline's stages have nothing to compute; it is in no part
IN_STEP = frozenset({STEP, FORWARD, BACKWARD, AFTER_BACKWARD, AFTER_UPDATE, BUBBLE})

ASIDE = "other/aside"  # `other` that is no part of train time: the meter's own work, and clock drift
AFTER_EVAL = "eval/after a pass"  # `eval` if more evaluation follows, and otherwise ASIDE

# The marks of a rollout, which may be inside a step or outside any. Their time becomes `step`.
CALL = "rollout/call"
WAIT = "rollout/wait"
AFTER_CALL = (
    "other/after a call"  # outside a rollout: the next call's time if that decodes, and otherwise `other`
)

RESERVED = IN_STEP | {STALL, LOST, DOWNTIME, ASIDE, AFTER_EVAL, CALL, WAIT, AFTER_CALL}
