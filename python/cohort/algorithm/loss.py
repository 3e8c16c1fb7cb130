"""A loss that is written in Python, which runs in a process of its own or in the script."""

import logging

from cohort import waiting
from cohort.algorithm.arguments import Arguments
from cohort.errors import InputError
from cohort.messages import ComputeLoss, LossComputed, MetricSum, Prepare
from cohort.processes.jobs import LossJob, Row, Signature, is_of_script
from cohort.processes.pool import Pool

ARGUMENTS = """logprobs old_logprobs advantages mask sampler_logprobs ref_logprobs teacher_logprobs
entropies correction_weights step grpo""".split()

log = logging.getLogger(__name__)


class LossFunction:
    def __init__(self, request: Prepare, pool: Pool) -> None:
        waiting.wait(pool.loaded())
        assert request.loss and pool.loss
        self._pool, self._source, self._seed = pool, request.loss, request.schedule.seed
        reference = request.loss.function
        self._name = pool.loss.loss_name if is_of_script(reference) else reference
        signature = Signature(**pool.loss.loss_signature)
        self.arguments = Arguments(f"The loss {self._name}", signature, ARGUMENTS)
        self.digest = pool.loss.code_digest
        if "teacher_logprobs" in signature.required and not request.teacher:
            raise InputError(
                f"The loss {self._name} needs teacher_logprobs, but teacher.path is not set."
            )

        given = {*ARGUMENTS} - (set() if request.teacher else {"teacher_logprobs"})
        self.own_arguments = [name for name in signature.named if name in given]
        self.reads_rows = signature.takes_all or bool({*signature.named} - {*ARGUMENTS})

    async def compute(self, request: ComputeLoss, rows: list[Row]) -> LossComputed:
        """`rows` are those of the request's completions, if it `reads_rows`."""
        job = LossJob(
            self._name,
            [completion.positions for completion in request.completions],
            request.values,
            self.arguments.of_rows(rows) | {"step": request.step},
            (self._seed, "loss", request.step, request.completions[0].group),
            self._source.timeout_s,
        )
        result = await self._pool.call(job)
        if result.failure:
            [(_, _, what, traceback)] = result.faults
            log.error("%s", traceback)
            raise InputError(f"In step {request.step}, the loss {self._name} {what}.")
        metrics = [MetricSum(*each) for each in result.value.pop("metrics")]
        return LossComputed(request.rank, **result.value, metrics=metrics)
