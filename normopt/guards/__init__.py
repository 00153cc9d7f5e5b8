"""Keep a converted module right on the calls that no recording saw, and after changes to it."""
