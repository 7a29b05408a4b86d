"""How finely files' timestamps advance. Two changes within one tick look like one."""

USUAL_TICK_S = 0.02
WHOLE_SECONDS_TICK_S = 2.02
"""The tick of timestamps with no fraction of a second. FAT's advance two seconds at a time."""
OLD_CHANGE_S = 60.0
"""A change that is this old is over, even if the clock that dated it differs a little from ours."""
