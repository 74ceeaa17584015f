# Numbers as they are
default: none
