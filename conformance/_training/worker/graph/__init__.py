"""The graph check: one untapped step from a state in which rounding can change no choice.

A whole step's float32 gradients are noisy only because a few ReLUs flip and a few windows of the
max pool pick another element. Without those, the reference predicts every tensor that a step
leaves to a few roundings. So the check needs no taps, and judges the very graph that trains.
"""
