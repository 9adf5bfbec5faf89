from host.launch import main

raise SystemExit(main())
