"""A control loop around `Point`, for the tests of the alarm."""


def drive(episode, steps, position=1150.0, drag=0.0, lever=None, tell=False):
    """Steps of `Point`, which `drag` pulls off its course. `lever` overrides the served action."""
    taken, applied = [], None
    for index in range(steps):
        taken.append(episode.act([position, 7], applied_action=applied if tell else None))
        applied = taken[-1].action if lever is None else [lever(index)]
        position += applied[0] - 50 + drag
    return taken, position
