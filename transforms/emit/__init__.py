"""From the finished graph to the tables of a .mnn file."""
