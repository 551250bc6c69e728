"""The statistics of a time to an event.

`outcomes` is always [examples, 2]: how long each was followed, and then 1 if that ended in the event or 0 if it was
censored. An example that is censored at a time is known to be free of the event up to and including that time.
A `risk` is a log hazard ratio.
"""
