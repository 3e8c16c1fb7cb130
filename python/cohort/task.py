"""A run's data, tokenizer and rewards together."""

import copy
import hashlib
import json
import random
import time
from typing import Any

import numpy as np

from cohort.messages import Prepare, Prepared, Score, Scored
from cohort.prompts import Prompts, load_tokenizer
from cohort.rewards import TrainerState, load_rewards
from cohort.rows import Rows


def _seed_user_code(*key: int) -> None:
    """Makes users' random numbers repeat with the run's seed, whatever was called before."""
    random.seed(str(key))
    np.random.seed(random.getrandbits(32))


class Task:
    def __init__(self, request: Prepare) -> None:
        self._request = request
        _seed_user_code(request.seed)
        self._rows = Rows(request.data.train, request.data.prompt_column)
        self._columns = [name for name in self._rows.columns if name != "prompt"]
        self._rewards = load_rewards(request.rewards, self._columns)
        self.tokenizer = load_tokenizer(request.model)
        self.prompts = Prompts(self._rows, self.tokenizer, request)
        self.prompts.check()

    def summary(self) -> Prepared:
        eos = self.tokenizer.eos_token_id
        vocabulary = self.tokenizer.get_vocab()
        essence = json.dumps([vocabulary, eos, self.tokenizer.chat_template], sort_keys=True)
        return Prepared(
            vocab_size=min(max(vocabulary.values()) + 1, self._request.embedding_rows),
            eos_ids=[] if eos is None else [eos],
            rows=len(self._rows),
            reward_names=[reward.name for reward in self._rewards],
            data_digest=self._rows.digest,
            tokenizer_digest=hashlib.sha256(essence.encode()).hexdigest()[:16],
            reward_digests=[reward.digest for reward in self._rewards],
        )

    def score(self, request: Score) -> Scored:
        began = time.monotonic()
        rendered = self.prompts.render(request.row)
        texts: list[str] = self.tokenizer.batch_decode(
            request.completions, skip_special_tokens=True
        )
        is_chat = not isinstance(rendered.source, str)
        row = self._rows[request.row]
        arguments: dict[str, Any] = {name: [row[name]] * len(texts) for name in self._columns}
        arguments |= {
            "prompts": [rendered.source] * len(texts),
            "completions": [[{"role": "assistant", "content": t}] if is_chat else t for t in texts],
            "completion_ids": request.completions,
            "trainer_state": TrainerState(
                request.step - 1, self._request.steps, request.group / len(self._rows)
            ),
        }
        _seed_user_code(self._request.seed, request.group)
        place = self._rows.place(request.row)
        scores = [reward.score(copy.deepcopy(arguments), place) for reward in self._rewards]
        return Scored(
            group=request.group,
            prompt=rendered.text,
            question=rendered.question,
            completions=texts,
            rewards=[list(of_completion) for of_completion in zip(*scores, strict=True)],
            seconds=time.monotonic() - began,
        )
