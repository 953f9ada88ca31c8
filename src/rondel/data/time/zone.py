"""How far a place's clocks are ahead of UTC, at any time."""

import datetime
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rondel.arrays import Integers
from rondel.data.time.parse import Stamps

if TYPE_CHECKING:
    from pandas import Index

_SECOND = np.timedelta64(1, "s")


class Zone(NamedTuple):
    """Holds the offsets that a table shows. Without a zone's `rules`, the last one holds from then
    on."""

    changes: Stamps  # in UTC: the first time with each offset
    offsets: Integers  # in seconds
    rules: datetime.tzinfo | None = None

    @classmethod
    def seen(cls, local: Stamps, offsets: Integers, rules: datetime.tzinfo | None) -> "Zone":
        utc = local - offsets * _SECOND
        order = np.argsort(utc, kind="stable")
        first = order[np.flatnonzero(np.diff(offsets[order], prepend=offsets[order[0]] - 1))]
        return cls(utc[first], offsets[first], rules)

    def local(self, utc: Stamps) -> Stamps:
        import pandas as pd

        if self.rules is None:
            return utc + self._offsets(self.changes, utc) * _SECOND
        aware = pd.DatetimeIndex(utc.ravel(), tz="UTC").tz_convert(self.rules)
        return aware.tz_localize(None).to_numpy().reshape(utc.shape)

    def utc(self, local: Stamps) -> Stamps:
        """Converts to UTC. A repeated hour is the first of the two, and a skipped one the next."""
        import pandas as pd

        if self.rules is None:
            return local - self._offsets(self.changes + self.offsets * _SECOND, local) * _SECOND
        aware = pd.DatetimeIndex(local.ravel()).tz_localize(
            self.rules, np.ones(local.size, bool), "shift_forward"
        )
        return aware.tz_convert(None).to_numpy().reshape(local.shape)

    def aware(self, utc: Stamps) -> "Index":
        """Returns the times with their zone. A column has one zone, so times with several offsets
        and no rules become objects."""
        import pandas as pd

        times = pd.DatetimeIndex(utc, tz="UTC")
        if self.rules is not None:
            return times.tz_convert(self.rules)
        offsets = self._offsets(self.changes, utc)
        zones = {
            offset: datetime.timezone(datetime.timedelta(seconds=offset))
            for offset in np.unique(offsets).tolist()
        }
        if len(zones) == 1:
            return times.tz_convert(*zones.values())
        mixed = np.empty(len(utc), object)
        for offset, zone in zones.items():
            mixed[offsets == offset] = times[offsets == offset].tz_convert(zone).astype(object)
        return pd.Index(mixed, dtype=object)

    def _offsets(self, changes: Stamps, times: Stamps) -> Integers:
        return self.offsets[np.maximum(np.searchsorted(changes, times, "right") - 1, 0)]
