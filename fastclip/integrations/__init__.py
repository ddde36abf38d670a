"""Callbacks for trainers. Each submodule imports the trainer that it is named after."""
