from dwindle.cli import main

raise SystemExit(main())
