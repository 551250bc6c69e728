from uwfmil.cli.main import main

raise SystemExit(main())
