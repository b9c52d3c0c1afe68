"""One rank's share of a batch that several ranks work on, so that the job counts each sample and token once."""

from dataclasses import dataclass

from mfu_meter.base.pipeline import Pipeline


@dataclass
class BatchShare:
    given_replicas: int | None = None  # the option `batch_replicas`
    sequence_shards: int = 1
    detected_replicas: int = 1  # by tensor parallelism
    pipeline: Pipeline | None = None

    @property
    def splits_samples_among_stages(self) -> bool:
        """Otherwise the first stage counts them all, as it does the tokens, which no other stage sees."""
        return bool(self.pipeline and self.given_replicas and not self.given_replicas % self.pipeline.ranks)

    def add_replicas(self, replicas: int) -> None:
        """A count has shown that so many ranks share each batch."""
        self.detected_replicas = max(self.detected_replicas, replicas)

    def samples(self, samples: float | None) -> float | None:
        if self.splits_samples_among_stages:
            return _divided(samples, (self.given_replicas or 1) * self.sequence_shards)
        if self.pipeline and not self.pipeline.has_first_stage:
            return 0
        return _divided(samples, self._replicas_of_a_stage * self.sequence_shards)

    def tokens(self, tokens: float | None) -> float | None:
        if tokens is not None and self.pipeline and not self.pipeline.has_first_stage:
            return 0
        return _divided(tokens, self._replicas_of_a_stage)

    @property
    def _replicas_of_a_stage(self) -> int:
        replicas = self.given_replicas or self.detected_replicas
        return (
            replicas // self.pipeline.ranks
            if self.pipeline and self.splits_samples_among_stages
            else replicas
        )


def _divided(amount: float | None, ranks: int) -> float | None:
    return amount if amount is None or ranks == 1 else amount / ranks
