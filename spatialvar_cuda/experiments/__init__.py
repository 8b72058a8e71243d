"""The paper's experiments and the ``spatialvar`` command. Needs the ``experiments`` extra."""
