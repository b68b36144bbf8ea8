"""`graft check`: what is wrong with a checkpoint and its adapters, before they are served."""
