"""TRL's scripts with images."""

import pytest
from datasets import Dataset
from peft import LoraConfig

import families
from cohort import GRPOConfig, GRPOTrainer
from oracles import assert_logprobs
from vision_models import Looking, make_vision_model, noise

IMAGES = [noise(seed, 12, 8 + 4 * seed) for seed in range(4)]


@pytest.mark.long
@pytest.mark.parametrize("way", ["frozen", "adapter"])
def test_a_script_trains_the_text_model_with_its_own_processor(tmp_path, way):
    processor = make_vision_model(folder := tmp_path / "model", "idefics3")
    model = Looking(families.load(folder), processor, lambda sample: [IMAGES[sample["row"]]])
    processor.image_processor.do_image_splitting = False
    chat = [{"role": "user", "content": "say"}]
    sizes = set()

    def reward(completion_ids, image, **_):
        sizes.update(each.size for each in image)
        return [sum(ids) % 17 for ids in completion_ids]

    options = {"per_device_train_batch_size": 8, "num_generations": 2, "max_completion_length": 5}
    trainer = GRPOTrainer(
        str(folder) if way == "frozen" else families.load(folder),
        reward,
        GRPOConfig(
            "out", max_steps=1, use_cpu=True, bf16=False, cohort={"log.samples": "all"}, **options
        ),
        Dataset.from_dict({"prompt": [chat] * 4, "image": IMAGES}),
        processing_class=processor,
        peft_config=LoraConfig(target_modules=".*text_model.*_proj") if way == "adapter" else None,
    )
    if way == "frozen":
        with pytest.raises(ValueError, match="cohort trains no vision tower"):
            trainer.train()
        for name, parameter in trainer.model.named_parameters():
            parameter.requires_grad &= "text_model." in name or "lm_head." in name
    trainer.train()
    assert_logprobs(model, trainer.run.samples)
    assert sizes == {each.size for each in IMAGES}
