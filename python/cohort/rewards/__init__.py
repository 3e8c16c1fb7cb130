"""Users' reward functions, and the processes that call them.

`scorer` splits a group of completions into calls, `chain` retries the calls that fail, and `pool`
sends them to reward processes. There, `process` receives a call, `function` or `native` makes it,
and `results` checks what it returns. `model` is the reward that a reward model makes.

A reward process may run another interpreter, so whatever it imports must work on Python 3.9.
"""
