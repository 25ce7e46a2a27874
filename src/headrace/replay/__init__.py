"""`headrace replay`: running one step's update again."""
