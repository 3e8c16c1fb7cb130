"""Users' reward functions, and the processes that call them.

Those processes may run another interpreter, so what they import needs only Python 3.9.
"""
