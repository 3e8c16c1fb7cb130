"""The text worker's side of the process that runs the model's processor and its vision tower."""

import asyncio
import base64
import itertools
import json
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cohort.errors import InputError
from cohort.images.picture import Layout, Picture
from cohort.messages import Image, Prepare
from cohort.processes.jobs import TowerJob, TowerSetup
from cohort.processes.pool import Pool

MAX_LAYOUTS = 1024  # that are remembered


class TowerError(InputError):
    """It is no one image's fault."""


def save_processor_kwargs(kwargs: dict[str, Any], folder: Path) -> None:
    """Makes them the defaults of the image processor whose files are in that folder."""
    for file in folder.glob("*processor_config.json") if kwargs else []:
        settings = json.loads(file.read_bytes())
        if file.name == "preprocessor_config.json":
            settings |= kwargs
        elif "image_processor" in settings:
            settings["image_processor"] |= kwargs
        file.unlink()  # it is read-only if the original is
        file.write_text(json.dumps(settings, indent=2) + "\n")


class Tower:
    """Its process starts with the first picture. A teacher's tower runs there too."""

    def __init__(self, request: Prepare, pool: Pool) -> None:
        assert request.tower
        options, kwargs = request.tower, request.data.processor_kwargs
        self._placeholder, self._pool = options.placeholder, pool
        self._setups = {
            name: TowerSetup(model.folder, kwargs, options.may_use_gpu, options.is_fp32)
            for name, model in (("model", request.model), ("teacher", request.teacher))
            if model
        }
        self._layouts: dict[tuple[int, int], Layout] = {}  # by size, oldest first
        self._encodings = weakref.WeakValueDictionary[str, asyncio.Future[list[list[bytes]]]]()

    async def measure(self, pictures: Sequence[Picture]) -> None:
        """Gives each its `layout`. Raises ValueError for one that the processor refuses."""
        for picture in pictures:
            layout = self._layouts.get(picture.size) or await self._layout_of(picture.size)
            picture.layout = self._layouts[picture.size] = layout
            if len(self._layouts) > MAX_LAYOUTS:
                del self._layouts[next(iter(self._layouts))]

    async def _layout_of(self, size: tuple[int, int]) -> Layout:
        own, *others = [
            await self._call(name, "layout_of", size=size, placeholder=self._placeholder)
            for name in self._setups
        ]
        if "refusal" in own:
            raise ValueError(f"the model's processor refuses an image ({own['refusal']})")
        if any(each != own for each in others):
            raise TowerError(
                "The teacher's processor makes other tokens of an image than the model's. Choose a "
                "teacher of the same kind, or give both one size in data.processor_kwargs."
            )
        return Layout(**own)

    def locate(self, ids: Sequence[int], pictures: Sequence[Picture]) -> list[Image]:
        """Finds the placeholders of measured pictures, or of the first of them."""
        if not pictures:
            return []
        expected = ((each, length) for each in pictures for length in each.layout.lengths)
        images, first = [], 0
        for id, run in itertools.groupby(ids):
            length = len([*run])
            if id == self._placeholder:
                picture, wanted = next(expected, (pictures[0], 0))
                if length != wanted:
                    raise ValueError("the text spells the placeholder of an image that it lacks")
                images.append(Image(picture.digest, first, length, picture.layout.columns))
            first += length
        return images

    async def encode(self, images: list[Image], pictures: Sequence[Picture]) -> list[Image]:
        """Returns those of `locate` with their features. Equal pictures are encoded once, for as
        long as any of them is kept."""
        features: list[list[bytes]] = []
        for picture in pictures:
            if len(features) < len(images):
                picture.features = self._encodings.get(picture.digest) or asyncio.ensure_future(
                    self._features_of(picture)
                )
                self._encodings[picture.digest] = picture.features
                features += await asyncio.shield(picture.features)
        return [replace(image, features=own) for image, own in zip(images, features, strict=True)]

    async def _features_of(self, picture: Picture) -> list[list[bytes]]:
        """By run of placeholders, and then by tower."""
        arguments = {"image": picture, "lengths": picture.layout.lengths}
        by_tower = [await self._call(name, "features_of", **arguments) for name in self._setups]
        return [[*map(base64.b64decode, run)] for run in zip(*by_tower, strict=True)]

    async def _call(self, name: str, function: str, **arguments: Any) -> Any:
        result = await self._pool.call(TowerJob(self._setups[name], function, arguments))
        if result.failure:
            raise TowerError(f"The {name}'s image processor or vision tower {result.faults[0][2]}.")
        return result.value
