"""A reward model: a sequence classifier with one label, which scores a prompt with its completion.

One reward process holds all of a run's reward models. Its calls are async, so that those of several
groups can share a forward pass.
"""

from __future__ import annotations

import asyncio
import functools
from typing import Any


def _load(name: str, revision: str | None, dtype: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """Returns the classifier and its tokenizer.

    transformers can load an adapter too, but would not tell that it has left the head random.
    """
    from transformers import AutoModelForSequenceClassification, AutoTokenizer
    from transformers.utils import find_adapter_config_file

    load = functools.partial(
        AutoModelForSequenceClassification.from_pretrained,
        dtype=dtype,
        output_loading_info=True,
        trust_remote_code=trust_remote_code,
    )
    load_tokenizer = functools.partial(
        AutoTokenizer.from_pretrained, trust_remote_code=trust_remote_code
    )
    if find_adapter_config_file(name, revision=revision):
        from peft import PeftConfig, PeftModel

        adapter = PeftConfig.from_pretrained(name, revision=revision)
        base = adapter.base_model_name_or_path
        model, loading = load(base, revision=adapter.revision, num_labels=1)
        model = PeftModel.from_pretrained(model, name, revision=revision, torch_device="cpu")
        saved = set(adapter.modules_to_save or [])
        missing = [key for key in loading["missing_keys"] if saved.isdisjoint(key.split("."))]
        try:
            tokenizer = load_tokenizer(name, revision=revision)
        except (OSError, ValueError):  # an adapter need not bring one
            tokenizer = load_tokenizer(base, revision=adapter.revision)
    else:
        model, loading = load(name, revision=revision)
        missing = loading["missing_keys"]
        tokenizer = load_tokenizer(name, revision=revision)
    if missing or model.config.num_labels != 1:
        raise ValueError(f"{name} is not a trained sequence classifier with one label")
    return model, tokenizer


class RewardModel:
    def __init__(
        self,
        model: Any,
        device: str,
        revision: str | None = None,
        dtype: str | None = None,
        batch_tokens: int = 16384,
        chat_template_kwargs: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
        tokenizer: Any = None,
    ) -> None:
        """`batch_tokens` limits a forward pass, padding included, unless one text is longer. In a
        script, `model` and `tokenizer` may be objects."""
        from transformers import AutoTokenizer

        if isinstance(model, str):
            dtype = dtype or ("float32" if device == "cpu" else "auto")
            model, own = _load(model, revision, dtype, trust_remote_code)
            tokenizer = tokenizer or own
        self._model = model
        self._tokenizer = tokenizer or AutoTokenizer.from_pretrained(
            model.config.name_or_path, trust_remote_code=trust_remote_code
        )
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        self._model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        self._model.to(device).eval()
        self._batch_tokens = batch_tokens
        self._template_kwargs = (chat_template_kwargs or {}) | {"tokenize": False}
        # A score's last bits depend on its batch. On a CPU, where a seed must repeat its run and
        # larger batches are no faster, each group is therefore a batch by itself.
        self.joins_groups = device != "cpu"
        self._waiting: list[tuple[list[list[int]], asyncio.Future[list[float]]]] = []
        self._device_is_free = asyncio.Lock()

    async def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        chats = (p + c for p, c in zip(prompts, completions) if not isinstance(p, str))
        lists = (m["content"] for chat in chats for m in chat if isinstance(m.get("content"), list))
        if any(isinstance(part, dict) and part.get("image") for parts in lists for part in parts):
            raise ValueError("a reward model reads no images; call it from a function of your own")
        texts = [
            prompt + completion
            if isinstance(prompt, str)
            else self._tokenizer.apply_chat_template(prompt + completion, **self._template_kwargs)
            for prompt, completion in zip(prompts, completions)
        ]
        scores: asyncio.Future[list[float]] = asyncio.get_running_loop().create_future()
        self._waiting.append((self._tokenizer(texts, add_special_tokens=False).input_ids, scores))
        async with self._device_is_free:
            while not scores.done():
                await self._score_waiting_groups()
        return scores.result()

    async def _score_waiting_groups(self) -> None:
        count = len(self._waiting) if self.joins_groups else 1
        groups, self._waiting = self._waiting[:count], self._waiting[count:]
        try:
            scores = await asyncio.to_thread(
                self._score, [ids for rows, _ in groups for ids in rows]
            )
        except asyncio.CancelledError:  # this call is late, but the others may not be
            self._waiting[:0] = groups
            raise
        except Exception as error:
            for _, future in groups:
                future.set_exception(error)
            return
        for rows, future in groups:
            future.set_result(scores[: len(rows)])
            del scores[: len(rows)]

    def _score(self, rows: list[list[int]]) -> list[float]:
        import torch

        scores = [0.0] * len(rows)
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))  # for less padding
        while order:
            size = max(1, self._batch_tokens // len(rows[order[0]]))
            chosen, order = order[:size], order[size:]
            batch = self._tokenizer.pad(
                {"input_ids": [rows[index] for index in chosen]},
                padding_side="right",
                return_tensors="pt",
            )
            with torch.inference_mode():
                logits = self._model(**batch.to(self._model.device)).logits
            for index, score in zip(chosen, logits[:, 0].tolist()):
                scores[index] = score
        return scores
