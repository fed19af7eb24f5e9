version: v2
modules:
  - path: protos
lint:
  use: [STANDARD]
  # The folders follow the Python package, so that the generated imports work unpatched.
  except: [PACKAGE_DIRECTORY_MATCH]
