"""One job a file: its recipe, data, model, loss, scores, predictions and pictures."""

from importlib import import_module

from recurra import plugins
from recurra.errors import InputError, suggest
from recurra.tasks.base import Exportable, PlainStage, Recipe, Task

# Named, not imported, so that a run loads only the libraries of its own task.
TASKS = {
    "pixels": "recurra.tasks.pixels:PixelTask",
    "copy": "recurra.tasks.copying:CopyTask",
    "adding": "recurra.tasks.adding:AddingTask",
    "frozen-laes": "recurra.tasks.frozen_laes:FrozenLAESTask",
    "chars": "recurra.tasks.chars:CharTask",
    "char-autoencoder": "recurra.tasks.char_autoencoder:CharAutoencoderTask",
    "music": "recurra.tasks.music:MusicTask",
    "spoken-words": "recurra.tasks.spoken_words:SpokenWordTask",
    "phones": "recurra.tasks.phones:PhoneTask",
    "handwriting": "recurra.tasks.handwriting.task:HandwritingTask",
    "classify-series": "recurra.tasks.series.classify:ClassifySeriesTask",
    "regress-series": "recurra.tasks.series.regress:RegressSeriesTask",
    "remaining-life": "recurra.tasks.remaining_life.task:RemainingLifeTask",
    "waveform": "recurra.tasks.waveform:WaveformTask",
    "forecast": "recurra.tasks.forecast:ForecastTask",
    "deep-autoencoder": "recurra.tasks.stacks.autoencoder:DeepAutoencoderTask",
    "deep-belief": "recurra.tasks.stacks.classifier:DeepBeliefTask",
    "layer-list": "recurra.tasks.layer_list:LayerListTask",
    "vae": "recurra.tasks.vae.task:VAETask",
    "lifelong-vae": "recurra.tasks.lifelong.task:LifelongTask",
    "vrnn": "recurra.tasks.vrnn.task:VRNNTask",
    "detect": "recurra.tasks.detect.task:DetectTask",
    "saccade": "recurra.tasks.large_images.saccade:SaccadeTask",
    "patches": "recurra.tasks.large_images.patches:PatchTask",
    "ram": "recurra.tasks.ram:RAMTask",
    "resnet-cifar": "recurra.tasks.resnet_cifar:ResNetTask",
    "classify-images": "recurra.tasks.classify_images:ClassifyImagesTask",
    "caption": "recurra.tasks.caption.task:CaptionTask",
    "skip-thought": "recurra.tasks.sentences.skip_thought:SkipThoughtTask",
    "expand-vocabulary": "recurra.tasks.sentences.expansion:ExpansionTask",
    "relatedness": "recurra.tasks.sentences.relatedness:RelatednessTask",
    "babi-dialog": "recurra.tasks.dialogue.task:DialogueTask",
    "kv-memory": "recurra.tasks.key_value.task:KeyValueTask",
    "noun-phrases": "recurra.tasks.noun_phrases:NounPhraseTask",
    "babi-qa": "recurra.tasks.babi_qa.memory:MemoryTask",
    "babi-qa-recurrent": "recurra.tasks.babi_qa.recurrent:ReaderTask",
}
FIT = {"fit": "recurra.tasks.module:ModuleTask"}  # Found in stored runs, but no recipe can start it.


def find(name: object) -> type[Task]:
    """The task of a resolved recipe."""
    return locate(name).value


def locate(name: object, origin: plugins.Origin | None = None) -> plugins.Plugin:
    """A shipped task or the user's own, with the name that a run stores for it."""
    if not isinstance(name, str):
        fault = "the recipe has no `task`" if name is None else f"there is no task {name!r}"
        raise InputError(f"{fault}. {suggest(str(name), TASKS)}")
    if home := FIT.get(name) or TASKS.get(name):
        module, _, task = home.partition(":")
        return plugins.Plugin(name, getattr(import_module(module), task))
    found = plugins.find("task", name, TASKS, origin)
    if not (isinstance(found.value, type) and issubclass(found.value, Task)):
        raise InputError(f"{name} is no task. Derive it from recurra.tasks.Task.")
    missing = sorted(found.value.__abstractmethods__) + ["recipe_type"] * (
        not hasattr(found.value, "recipe_type")
    )
    if missing:
        raise InputError(f"the task {name} is incomplete. Define {', '.join(missing)}.")
    return found


__all__ = ["TASKS", "Exportable", "PlainStage", "Recipe", "Task", "find", "locate"]
