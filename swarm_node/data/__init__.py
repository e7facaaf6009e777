"""From the organiser's text to the rows of tokens that peers train on."""
