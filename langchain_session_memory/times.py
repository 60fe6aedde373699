"""Times, which are stored as microseconds since 1970, and the time zone that a model is told of."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from .errors import InvalidInputError

logger = logging.getLogger(__name__)


SECOND = 10**6
ALL_TIME = range(-(2**63), 2**63 - 1)

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EARLIEST, _LATEST = datetime.min + timedelta(days=3), datetime.max - timedelta(days=3)
_MICROSECOND = timedelta(microseconds=1)


def now() -> int:
    return time.time_ns() // 1000


def to_datetime(micros: int) -> datetime:
    return _EPOCH + micros * _MICROSECOND


def to_micros(moment: datetime) -> int:
    """A time with no zone is local time."""
    # The first and the last days of the calendar move inwards, to where every zone has them.
    first, last = (end.replace(tzinfo=moment.tzinfo) for end in (_EARLIEST, _LATEST))
    return (min(max(moment, first), last).astimezone(UTC) - _EPOCH) // _MICROSECOND


def time_range(since: datetime | None, until: datetime | None) -> range:
    """Return the times from `since` to before `until`. One with no time zone is local time."""
    ends = []
    for moment, default in ((since, ALL_TIME.start), (until, ALL_TIME.stop)):
        if not isinstance(moment, datetime | None):
            raise InvalidInputError(f"since and until are datetimes, not {moment!r:.80}.")
        ends.append(default if moment is None else to_micros(moment))
    if ends[0] > ends[1]:
        raise InvalidInputError(f"since ({since}) is after until ({until}). Swap them.")
    return range(*ends)


Timezone = str | tzinfo | Callable[[str], str | tzinfo | None] | None
ZoneOf = Callable[[str | None], tzinfo | None]
"""Gives a user's zone. None stands for the process's, as it does in `datetime.astimezone`."""


def zones(timezone: Timezone) -> ZoneOf:
    """Check the `timezone` setting. A function is not asked about a session that has no user."""
    if not callable(timezone):
        zone = _zone(timezone)
        return lambda _: zone

    def zone_of(user_id: str | None) -> tzinfo | None:
        try:
            return None if user_id is None else _zone(timezone(user_id))
        except Exception as error:
            logger.warning("The timezone function failed, so the process's zone is used: %r", error)
            return None

    return zone_of


def in_zone(moment: datetime, zone: tzinfo | None) -> datetime:
    try:
        return moment.astimezone(zone)
    except (OverflowError, ValueError, OSError):  # The moment is at the very end of the calendar.
        return moment


def _zone(name: object) -> tzinfo | None:
    if isinstance(name, tzinfo | None):
        return name
    try:
        return ZoneInfo(str(name))
    except (KeyError, ValueError, OSError):
        raise InvalidInputError(
            f"timezone must name a zone, such as 'Europe/Oslo', not {name!r:.80}. "
            "If the system has no list of zones, install tzdata."
        ) from None
