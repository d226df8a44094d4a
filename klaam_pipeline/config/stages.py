"""A run's two stages, and the time that they are expected to take."""

from dataclasses import dataclass

from klaam_pipeline.config.defaults import WHISPER_SECONDS, Machine, ModelFacts, count_layers
from klaam_pipeline.config.recipe import Recipe

_FRAMES_PER_SECOND = 50
_BYTES_PER_CACHED_VALUE = 2
# A layer's weights, as a multiple of the square of its width.
_TRANSFORMER_WEIGHTS = 12
_CONFORMER_WEIGHTS = 23
_DECODER_WEIGHTS = 5  # as if each of the encoder's frames passed them; there are far fewer tokens
_LORA_BACKWARD_FACTOR = 1.4  # times the forward pass; a frozen matrix needs no gradient of its own
_ADAPTER_FLOP = 6e8  # to train on a second of audio
_FEATURE_ENCODER_FLOP = 5e9  # wav2vec2's, for a second of audio
# Operations a second. The cores' were measured on AMD Zen 3 and Zen 5, and the GPU's is a guess.
_CORE_FLOPS = 75e9
_BFLOAT16_CORE_FLOPS = 180e9
_GPU_FLOPS = 80e12
_GPU_STEP_SECONDS = 0.06  # the least that the host needs to launch a step


@dataclass(frozen=True, kw_only=True)
class Stages:
    """The adapter and the head learn alone for `adapter_steps`, and then with the unfrozen layers."""

    adapter_steps: int
    layers: int
    frozen_layers: int  # in both stages
    is_cached: bool

    @classmethod
    def of(cls, recipe: Recipe, layers: int) -> "Stages":
        return cls(
            adapter_steps=recipe.adapter_steps,
            layers=layers,
            frozen_layers=recipe.freeze_layers,
            is_cached=recipe.cache_frozen_layers,
        )

    def frozen_at(self, step: int) -> int:
        """Return how many layers are frozen in the step with this number, counted from 0."""
        return self.layers if step < self.adapter_steps else self.frozen_layers

    def cached_at(self, step: int) -> int:
        """Return the number of layers whose output this step reads from the cache. With 0 it reads audio."""
        return self.frozen_at(step) if self.is_cached else 0

    def cached_in_batch(self, step_batches: int, batch_number: int) -> int:
        """Return `cached_at` for a batch of a schedule whose steps have `step_batches` each."""
        return self.cached_at(batch_number // step_batches)

    def cached_depths(self, first_step: int, steps: int) -> list[int]:
        """Return each number of layers whose output the steps from `first_step` on read from the cache."""
        return sorted({self.cached_at(first_step), self.cached_at(steps - 1)} - {0})

    def cache_bytes(self, seconds: float, width: int, steps: int) -> float:
        """Return the disk that the cache would take for so much audio."""
        depths = {self.frozen_at(0), self.frozen_at(steps - 1)} - {0}
        return len(depths) * seconds * _FRAMES_PER_SECOND * width * _BYTES_PER_CACHED_VALUE


class Timing:
    """A rough estimate of how long a run's parts take, from their arithmetic and the machine's speed."""

    def __init__(self, recipe: Recipe, model: ModelFacts, machine: Machine, step_seconds: float) -> None:
        self._stages = Stages.of(recipe, count_layers(recipe, model))
        self._step_seconds = step_seconds  # of audio
        weights = (_CONFORMER_WEIGHTS if model.is_w2v_bert else _TRANSFORMER_WEIGHTS) * model.width**2
        self._layer_flop = 2 * weights * _FRAMES_PER_SECOND
        self._front_flop = 0 if model.is_w2v_bert else _FEATURE_ENCODER_FLOP
        self._decoder_flop = 0.0
        if model.is_whisper:
            self._layer_flop += 4 * model.width * _FRAMES_PER_SECOND**2 * WHISPER_SECONDS  # attention
            self._front_flop = 0
            self._decoder_flop = (
                _DECODER_WEIGHTS * model.width**2 * model.decoder_layers * _FRAMES_PER_SECOND * 2
            )
        self._backward_factor = _LORA_BACKWARD_FACTOR if recipe.lora_rank else 2
        self._min_step_time = _GPU_STEP_SECONDS if machine.has_gpu else 0
        wants_bfloat16 = recipe.dtype in ("auto", "bfloat16") or recipe.training_arguments.get("bf16")
        if machine.has_gpu:
            self._flops = _GPU_FLOPS * machine.world_size
        elif wants_bfloat16 and machine.cpu_has_bfloat16:
            self._flops = _BFLOAT16_CORE_FLOPS * machine.cpu_cores
        else:
            self._flops = _CORE_FLOPS * machine.cpu_cores

    def of_steps(self, first_step: int, end_step: int) -> float:
        """Return the seconds that the steps from `first_step` up to `end_step` take."""
        boundary = min(max(self._stages.adapter_steps, first_step), end_step)
        return (boundary - first_step) * self._of_step(0) + (end_step - boundary) * self._of_step(boundary)

    def of_run(self, steps: int, evaluations: int, train_seconds: float, dev_seconds: float) -> float:
        """Return the seconds of a whole run that starts with an empty cache."""
        stages = self._stages
        from_audio = self._forward_flop(0)
        flop = dev_seconds * (from_audio + evaluations * self._forward_flop(stages.cached_at(steps)) / 2)
        if stages.is_cached:
            flop += (train_seconds + dev_seconds) * (from_audio - self._forward_flop(stages.cached_at(0)))
        return flop / self._flops + self.of_steps(0, steps)

    def _of_step(self, step: int) -> float:
        stages = self._stages
        trained = (stages.layers - stages.frozen_at(step)) * self._layer_flop + self._decoder_flop
        backward = self._backward_factor * trained
        flop = self._forward_flop(stages.cached_at(step)) + backward + _ADAPTER_FLOP
        return max(self._step_seconds * flop / self._flops, self._min_step_time)

    def _forward_flop(self, first_layer: int) -> float:
        front = 0 if first_layer else self._front_flop
        return front + (self._stages.layers - first_layer) * self._layer_flop + self._decoder_flop
