"""A trainer's rewards, loss, tools and environment, as settings. An object runs in the script.
A text names a function as a config does, or else a reward model, and runs in another process."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from cohort.api.script import Script, distinct
from cohort.processes.reward import is_async
from cohort.user_code import name_of, owner_of

if TYPE_CHECKING:
    from cohort.api.trainer import BaseTrainer

TIMEOUT_S = 1800  # of one call in the script, where TRL has no limit


def settings_of(
    trainer: "BaseTrainer",
    script: Script,
    stored_rewards: Sequence[Any] = (),
    moved: Callable[[str], str] = str,
) -> dict[str, Any]:
    """A resumed run keeps the reward models of its `stored_rewards`, which `moved` finds."""

    def reference(key: str, function: Any) -> str:
        return function if isinstance(function, str) else script.add_function(key, function)

    items = [_reward_item(trainer, script, index) for index in range(len(trainer.reward_funcs))]
    weights = trainer.args.reward_weights
    for index, name in enumerate(distinct([item["name"] for item in items])):
        stored = dict(enumerate(stored_rewards)).get(index, {})
        if stored.get("model") and "model" not in items[index]:
            items[index] = stored | {"model": moved(stored["model"])}
        items[index] |= {"name": name, "weight": 1 if weights is None else weights[index]}
    tools = [reference(f"tool_{index}", tool) for index, tool in enumerate(trainer.tools)]
    rollout: dict[str, Any] = {"tools": tools}
    if factory := trainer.environment_factory:
        rollout["environment"] = reference("environment", factory)
    if any(map(callable, [factory, *trainer.tools])):
        rollout["tool_timeout_s"] = TIMEOUT_S
    settings: dict[str, Any] = {"rewards": items, "rollout": rollout}
    if loss := trainer.compute_loss_func:
        settings["grpo.loss_type"] = reference("loss", loss)
    return settings


def _reward_item(trainer: "BaseTrainer", script: Script, index: int) -> dict[str, Any]:
    reward, args = trainer.reward_funcs[index], trainer.args
    tokenizer = dict(enumerate(trainer.reward_processing_classes)).get(index)
    if isinstance(reward, str) and ":" in reward:
        return {"function": reward, "name": reward.rpartition(":")[2]}
    if not isinstance(reward, (str, torch.nn.Module)):
        called = _called_as_in_trl(trainer, lambda: trainer.reward_funcs[index])
        function = script.add_function(f"reward_{index}", reward, called)
        return {"function": function, "name": name_of(reward), "timeout_s": TIMEOUT_S}

    from cohort.rewards.model import RewardModel

    path = reward if isinstance(reward, str) else reward.config.name_or_path
    name = path.rpartition("/")[2] or "model"
    device = "cuda" if torch.cuda.device_count() > 0 and not args.use_cpu else "cpu"
    kwargs: dict[str, Any] = {"chat_template_kwargs": args.chat_template_kwargs}
    model_kwargs: Any = args.model_init_kwargs or {}
    if args.trust_remote_code or model_kwargs.get("trust_remote_code"):
        kwargs["trust_remote_code"] = True
    if isinstance(reward, str) and tokenizer is None:
        return {"model": reward, "name": name, "device": device, "kwargs": kwargs}
    model = RewardModel(reward, device, tokenizer=tokenizer, **kwargs)
    function = script.add_function(f"reward_{index}", path, model)
    return {"function": function, "name": name, "timeout_s": TIMEOUT_S}


def _called_as_in_trl(trainer: "BaseTrainer", reward: Callable[[], Any]) -> Callable[..., Any]:
    """Wraps a reward so that it gets all of TRL's arguments whatever its signature, and NaN means
    None. It is looked up for each call, since a callback may put another in its place."""

    def call(arguments: dict[str, Any]) -> Any:
        return reward()(**arguments | {"trainer_state": trainer.state})

    def without_nan(scores: Any) -> Any:
        if not isinstance(scores, Iterable) or isinstance(scores, str):
            return scores  # for the server to refuse
        return [None if score != score else score for score in scores]

    def blocking(**arguments: Any) -> Any:
        return without_nan(call(arguments))

    async def awaiting(**arguments: Any) -> Any:
        return without_nan(await call(arguments))

    wrapper: Callable[..., Any] = awaiting if is_async(reward()) else blocking
    vars(wrapper)["__self__"] = owner_of(reward())  # which may have a state
    return wrapper
