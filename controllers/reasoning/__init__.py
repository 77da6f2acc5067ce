"""Methods that lengthen, shorten, revise or escalate one line of reasoning."""
