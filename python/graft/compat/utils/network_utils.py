"""TRL imports these, and calls them only to set up a transfer of whole weights."""

from graft.library.weight_updates import refused

get_ip = refused("get_ip")
get_open_port = refused("get_open_port")
