"""Which tuner fine-tunes which task."""

from rondel.data.readers import Data
from rondel.tasks.base import AnyTask
from rondel.tasks.classify.classes import Classify
from rondel.tasks.classify.label_sets import ClassifySets
from rondel.tasks.classify.numbers import Regress
from rondel.tasks.fine_tuning.classify import ClassTuner, ExampleTuner, SetTuner
from rondel.tasks.fine_tuning.forecast import ForecastTuner
from rondel.tasks.fine_tuning.generation import LanguageTuner, OutputTuner, TranslateTuner
from rondel.tasks.fine_tuning.steps import FrameTuner, SignalTuner, WordTuner
from rondel.tasks.fine_tuning.tuner import Tuner
from rondel.tasks.forecast.task import Forecast
from rondel.tasks.lm.task import LanguageModel
from rondel.tasks.seq2seq.caption import Caption
from rondel.tasks.seq2seq.translate import Translate
from rondel.tasks.signals.task import RegressFrames
from rondel.tasks.tag.frames import TagFrames
from rondel.tasks.tag.words import TagWords

AnyTuner = Tuner[AnyTask, Data]

_TUNERS: dict[type, type] = {
    LanguageModel: LanguageTuner,
    Translate: TranslateTuner,
    Caption: OutputTuner,
    Classify: ClassTuner,
    ClassifySets: SetTuner,
    Regress: ExampleTuner,
    TagWords: WordTuner,
    TagFrames: FrameTuner,
    RegressFrames: SignalTuner,
    Forecast: ForecastTuner,
}


def tuner_for(task: AnyTask) -> AnyTuner:
    """Returns the task's tuner. One that is not listed only takes over its base model's weights."""
    tuner = next((tuner for kind, tuner in _TUNERS.items() if isinstance(task, kind)), Tuner)
    return tuner(task)
