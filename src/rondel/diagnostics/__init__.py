"""Looking inside a recurrent network: gradients through time, states, gates and units."""

from rondel.diagnostics.activity import Activity
from rondel.diagnostics.probe import Flow, Probe
from rondel.diagnostics.units import Ranking, find_units, text_masks

__all__ = ["Activity", "Flow", "Probe", "Ranking", "find_units", "text_masks"]
