"""Step control: how long each step of the rule is, and when to stop.

`descent` halves a step that does harm, `damping` bends it towards the gradient, and `schedule`
follows falling rates through minibatches. Each hands `loop.run` one update.
"""
