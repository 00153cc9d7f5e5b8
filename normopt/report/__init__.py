"""What a conversion did, as data and as a web page."""
