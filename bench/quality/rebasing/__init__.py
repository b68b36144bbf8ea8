"""The experiment on whether rebasing an adapter onto AWQ improves its answers."""
