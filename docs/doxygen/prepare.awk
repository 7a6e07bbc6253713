# Rewrites one header for Doxygen. It relies on the layout that clang-format gives the header.

# Internal namespaces and types are left out, and so are specialisations of standard templates.
/^namespace ([a-z_]+::)*internal \{$/ { skip_through = "^}  // namespace .*internal$" }
/^(struct|class) (internal|std)::.*\{$/ { skip_through = "^};$" }
skip_through != "" {
  if ($0 ~ skip_through) skip_through = ""
  comment = ""
  next
}

# So are the members under this heading, up to the next blank line or the end of the class.
/^ *\/\/ For the library's own use/ { in_own_use = 1 }
in_own_use && /^(\};)?$/ { in_own_use = 0 }
in_own_use { next }

# So is any other member function of one line that has an internal type in its signature.
/^  [^ \/][^{=)]*internal::[^{]*\).*[;}]$/ {
  comment = ""
  next
}

# A comment or a `template <>` is held back, in case the declaration after it is left out. Doxygen
# ignores plain comments, so those at the top level get a third slash.
/^ *\/\/\// || $0 == "template <>" {
  comment = comment $0 "\n"
  next
}
/^\/\/( |$)/ && !/NOLINT|clang-format/ {
  comment = comment "/" $0 "\n"
  next
}

# A comment before a blank line is about many declarations, so it joins the file's description.
{
  if (comment != "" && $0 == "") description = description "///\n" comment
  else printf "%s", comment
  comment = ""
  print
}

END { printf "\n/// @file\n%s", description }
