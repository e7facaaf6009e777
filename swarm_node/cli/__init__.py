"""The commands. They import torch and hivemind only once they run, so that --help is quick."""
