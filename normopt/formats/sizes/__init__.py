"""The conditions on sizes under which a captured program is the model, found once for every format."""
