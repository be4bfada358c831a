"""PureJaxRL's keys and calling convention."""
